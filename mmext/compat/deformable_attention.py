"""Bringing MMCV's deformable attention on a CPU to mmext's kernels.

There its module never calls ``mmcv._ext``. It calls a function of torch's own operators, which can
do things that a kernel cannot. So what needs those still runs on that function.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .mmcv_ext.supply import kernels

Attention = Callable[..., Tensor]
# Before 2.7, torch cannot tell an export from a compilation.
_is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)


def attention_patch() -> tuple[ModuleType, dict[str, Attention]]:
    """MMCV's module, and the attribute to give it."""
    module = importlib.import_module("mmcv.ops.multi_scale_deform_attn")
    name = "multi_scale_deformable_attn_pytorch"
    current = getattr(module, name)
    # Patches may overlap and end in any order, so none may call an earlier one.
    is_ours = getattr(current, "__globals__", None) is globals()
    return module, {name: _routed(current.__wrapped__ if is_ours else current)}


def _routed(plain: Attention) -> Attention:
    @functools.wraps(plain)
    def attend(
        value: Tensor,
        value_spatial_shapes: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
    ) -> Tensor:
        args = value, value_spatial_shapes, sampling_locations, attention_weights
        if not (_suits_kernels(args) and _are_usual(attention_weights, value, sampling_locations)):
            return plain(*args)
        if torch.compiler.is_compiling():  # A compiled graph has no second derivative anyway.
            return kernels().ms_deform_attn(*_with_starts(*args))
        cells = int(value_spatial_shapes.prod(-1).sum())
        if value.shape[1:2] != (cells,):  # The kernels allow spare keys, which MMCV refuses.
            return plain(*args)
        return _TwiceDifferentiable.apply(*args, plain)

    return attend


def _suits_kernels(args: tuple[Any, ...]) -> bool:
    """A traced or exported model must run without mmext, and the kernels have no forward mode."""
    return (
        not (torch.jit.is_tracing() or _is_exporting() or torch.onnx.is_in_onnx_export())
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and all(isinstance(arg, Tensor) and arg.device.type == "cpu" for arg in args)
    )


def _are_usual(weights: Tensor, value: Tensor, locations: Tensor) -> bool:
    """MMCV's function also takes flattened weights, and promotes their type with the values'."""
    widens = weights.dtype is torch.float64 and value.dtype is not torch.float64
    return weights.shape == locations.shape[:5] and weights.is_floating_point() and not widens


def _with_starts(value: Tensor, shapes: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    cells = shapes.prod(-1)
    return value, shapes, cells.cumsum(0) - cells, *rest


class _TwiceDifferentiable(torch.autograd.Function):
    """The kernels, but for a backward pass with ``create_graph``, which MMCV's function takes."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *tensors, ctx.plain = args
        ctx.save_for_backward(*tensors)
        return kernels().ms_deform_attn(*_with_starts(*tensors))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        value, shapes, locations, weights = saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            # Copies keep the derivatives partial if one input was made from another.
            wide = torch.promote_types(value.dtype, locations.dtype)
            inputs = [t.to(wide, copy=True).requires_grad_() for t in (value, locations, weights)]
            output = ctx.plain(inputs[0], shapes, *inputs[1:])
            grads = torch.autograd.grad(output, inputs, grad.to(output.dtype), create_graph=True)
        else:
            grads = kernels().ms_deform_attn_backward(grad, *_with_starts(*saved))
        return grads[0], None, grads[1], grads[2], None

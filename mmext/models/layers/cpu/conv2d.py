"""Convolutions by Winograd's method, as matrix products or depthwise, with what follows them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmext.models.tracing import is_fx_child, record_as_leaf
from mmext.ops.runtime import observers
from mmext.ops.runtime.layouts import is_channels_last
from mmext.ops.specs import convolution
from mmext.ops.specs.convolution import SAME_3X3, Geometry

from . import sparse_grad, specs
from .gradients import gradients, scaled
from .methods import choose_method, geometry_of, is_plain_cpu_call

# On a smaller input, finding the cells with a gradient takes as long as it saves.
_LEAST_SPARSE_ELEMENTS = 2**16


class Plan(NamedTuple):
    """How a call is computed. Without a ``method``, only its sparse backward pass is mmext's."""

    geometry: Geometry
    method: str | None
    sparse: bool = False


class FastConv2d(nn.Conv2d):
    """What an ``nn.Conv2d`` is converted to. Its results differ only by rounding.

    On a GPU, under autocast or ``torch.func`` and in compiled or exported code it is torch's own
    convolution.

    Attributes:
        winograd: Whether a 3x3 window takes Winograd's method on channels-last maps.
        direct: Whether such maps otherwise take the direct or the depthwise kernel.
        sparse_grad: Whether the backward pass looks for a gradient that is nearly all zero, as in
            a box branch, whose loss reads only the positive anchors.
    """

    winograd = False
    direct = False
    sparse_grad = False

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a whole branch)
            if is_fx_child(self, input):
                return record_as_leaf(self, input)
        return self._conv_forward(input, self.weight, self.bias)

    def fused_forward(
        self,
        input: Tensor,
        plan: Plan,
        scale: Tensor | None,
        shift: Tensor | None,
        residual: Tensor | None,
        activation: str,
    ) -> Tensor:
        """As :func:`run`. Being a method, it counts for this layer in the profile."""
        return run(input, self.weight, plan, scale, shift, residual, activation)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting():
            plan = plan_of(self, input, weight, bias)
            if plan is not None:
                return run(input, weight, plan, None, bias)
        return F.conv2d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)


def is_same_3x3(conv: Any) -> bool:
    """Whether a convolution has the one form that Winograd's method and the sparse pass take."""
    return conv.kernel_size == (3, 3) and geometry_of(conv) == SAME_3X3


def plan_of(conv: FastConv2d, input: Tensor, weight: Tensor, bias: Tensor | None) -> Plan | None:
    """A layer's plan for a call, or None if torch computes it."""
    if not is_plain_cpu_call(input, weight, bias) or input.dim() != 4:
        return None
    geometry = geometry_of(conv)
    # torch goes by the weight, which may have been replaced by one of another size.
    if geometry is None or weight.shape[2:] != conv.kernel_size:
        return None
    method = None
    if is_channels_last(input):
        method = choose_method(input, weight, geometry, conv.winograd, conv.direct)
    sparse = conv.sparse_grad and torch.is_grad_enabled() and is_same_3x3(conv)
    sparse = sparse and input.numel() >= _LEAST_SPARSE_ELEMENTS
    return Plan(geometry, method, sparse) if method or sparse else None


def convolve_3x3(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Give ``conv2d(input, weight, bias, padding=1)``, by the fastest method."""
    if is_plain_cpu_call(input, weight, bias) and input.dim() == 4 and is_channels_last(input):
        plan = Plan(SAME_3X3, choose_method(input, weight, SAME_3X3, winograd=True, direct=True))
        if plan.method:
            return run(input, weight, plan, None, bias)
    return F.conv2d(input, weight, bias, padding=1)


def run(
    input: Tensor,
    weight: Tensor,
    plan: Plan,
    scale: Tensor | None,
    shift: Tensor | None,
    residual: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    """``activation(conv2d(input, weight) * scale + shift + residual)``. SiLU has no gradient."""
    tensors = input, weight, scale, shift, residual
    if needs_grad(*tensors):
        return _Convolution.apply(*tensors, plan, activation)
    return _forward(*tensors, plan, activation)


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _forward(
    input: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    residual: Tensor | None,
    plan: Plan,
    activation: str,
) -> Tensor:
    if plan.method is None:
        return F.conv2d(input, weight, shift, padding=1)
    args = input, weight, shift, plan.geometry, scale, residual, activation
    return observers.call(specs.FORWARD[plan.method], args)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        output = _forward(*args)
        ctx.plan, activation = args[5:]
        ctx.save_for_backward(*args[:3], output if activation == "relu" else None)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, scale, output = ctx.saved_tensors
        needs = ctx.needs_input_grad[:5]
        # Only torch's own passes have second derivatives.
        free = not torch.is_grad_enabled()
        of_scale = of_shift = None
        if output is not None and free:
            grad, of_shift = observers.call(specs.RELU_BACKWARD, (grad, output))
        elif output is not None:
            grad = grad.masked_fill(output <= 0, 0)
        wanted = [needs[0], needs[1] or needs[2], needs[3] and of_shift is None]
        # The backward pass may be called from inside an autocast region.
        with torch.autocast("cpu", enabled=False):
            of_input, of_weight, sums = _gradients(ctx.plan, grad, input, weight, scale, wanted)
        if scale is not None and wanted[1]:
            of_scale = (of_weight * weight).sum(dim=(1, 2, 3)) if needs[2] else None
            of_weight = (
                of_weight.mul_(scale.view(-1, 1, 1, 1)) if free else scaled(of_weight, scale)
            )
        grads = of_input, of_weight, of_scale, sums if wanted[2] else of_shift, grad
        return *(g if need else None for g, need in zip(grads, needs, strict=True)), None, None


def _gradients(
    plan: Plan,
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor, ...]:
    def args(weight: Tensor) -> tuple[Any, ...]:
        return grad, input, weight, plan.geometry, wanted

    free = not torch.is_grad_enabled()
    cells = sparse_grad.nonzero_cells(grad) if free and plan.sparse else None
    if cells is not None:
        kernel = functools.partial(specs.convolutions.sparse_backward, cells)
        return observers.call(specs.SPARSE_BACKWARD, args(scaled(weight, scale)), kernel)
    if not free or plan.method is None:
        return convolution.gradients(*args(scaled(weight, scale)))
    # The kernel scales the filters as it reads them, so only an observer needs the product.
    kernel = functools.partial(
        gradients, plan.method, grad, input, weight, plan.geometry, wanted, scale
    )
    if not observers.is_observing():
        return kernel()
    return observers.call(
        specs.BACKWARD[plan.method], args(scaled(weight, scale)), lambda *_: kernel()
    )

"""Faster algorithms for the 3x3 convolutions that are most of a detector's time on a CPU."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmext.models.tracing import is_fx_child, is_traced, is_transformed, record_as_leaf
from mmext.ops.runtime import observers
from mmext.ops.runtime.layouts import is_channels_last
from mmext.ops.specs.convolution import SAME_3X3, gradients

from ..conversion import convert_layer
from . import sparse_grad, specs, winograd

# On a smaller input, finding the cells with a gradient takes as long as it saves.
_LEAST_SPARSE_ELEMENTS = 2**16


class Conv3x3(nn.Conv2d):
    """What :func:`speed_up` makes of an ``nn.Conv2d``. Its results differ only by rounding.

    On a GPU, under autocast or ``torch.func`` and in compiled or exported code it is torch's own
    convolution.

    Attributes:
        winograd: Whether large, wide channels-last maps take Winograd's method.
        sparse_grad: Whether the backward pass looks for a gradient that is nearly all zero, as in
            a box branch, whose loss reads only the positive anchors.
    """

    winograd = False
    sparse_grad = False

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a whole branch)
            if is_fx_child(self, input):
                return record_as_leaf(self, input)
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.jit.is_scripting():  # TorchScript compiles this branch alone.
            return F.conv2d(input, weight, bias, padding=1)
        return convolve(input, weight, bias, self.winograd, self.sparse_grad)


def speed_up(conv: Any, **options: bool) -> Any:
    """Give the module to use in ``conv``'s place, with these attributes of :class:`Conv3x3` set.

    One that cannot use them comes back unchanged.
    """
    if type(conv) is not nn.Conv2d and not hasattr(type(conv), "winograd"):
        return conv
    form = (conv.kernel_size, conv.stride, conv.padding, conv.dilation)
    plain = conv.groups == 1 and conv.padding_mode == "zeros"
    if plain and form == ((3, 3), (1, 1), (1, 1), (1, 1)):
        if type(conv) is nn.Conv2d:
            conv = convert_layer(conv, Conv3x3)
        vars(conv).update(options)
    return conv


def speed_up_all(model: nn.Module, **options: bool) -> None:
    """Apply :func:`speed_up` to every layer of a model. A shared layer stays shared."""
    converted = {layer: speed_up(layer, **options) for layer in model.modules()}
    for parent in converted:
        # named_children() would list a layer once that a parent holds twice.
        for name, child in list(parent._modules.items()):
            if child is not None and converted[child] is not child:
                parent.register_module(name, converted[child])


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, by_winograd: bool, sparse: bool = False
) -> Tensor:
    """Give ``conv2d(input, weight, bias, padding=1)``, by the allowed algorithms where faster."""
    if _is_plain_cpu_call(input, weight) and (bias is None or bias.dtype == weight.dtype):
        by_winograd = by_winograd and is_channels_last(input) and winograd.is_faster(input, weight)
        sparse = sparse and torch.is_grad_enabled() and input.numel() >= _LEAST_SPARSE_ELEMENTS
        if by_winograd or sparse:
            return _Convolution.apply(input, weight, bias, by_winograd, sparse)
    return F.conv2d(input, weight, bias, padding=1)


def _is_plain_cpu_call(input: Tensor, weight: Tensor) -> bool:
    if is_traced() or is_transformed():
        return False
    # Under torch.fx the input is no tensor. A wrong input gets torch's own error.
    if not isinstance(input, Tensor) or torch.is_autocast_enabled("cpu"):
        return False
    fits = input.dim() == 4 and input.size(1) == weight.size(1) and input.dtype == weight.dtype
    return fits and input.is_cpu and input.dtype in (torch.float32, torch.float64)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        input: Tensor, weight: Tensor, bias: Tensor | None, by_winograd: bool, sparse: bool
    ) -> Tensor:
        if by_winograd:
            return observers.call(specs.WINOGRAD, (input, weight, bias, SAME_3X3))
        return F.conv2d(input, weight, bias, padding=1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.by_winograd, ctx.sparse = inputs[3:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:3]
        # Only torch's own pass has second derivatives.
        free = not torch.is_grad_enabled()
        cells = sparse_grad.nonzero_cells(grad) if free and ctx.sparse else None
        args = grad, input, weight, SAME_3X3, list(wanted)
        # The backward pass may be called from inside an autocast region.
        with torch.autocast("cpu", enabled=False):
            if cells is not None:
                kernel = functools.partial(specs.sparse_backward, cells)
                grads = observers.call(specs.SPARSE_BACKWARD, args, kernel)
            elif free and ctx.by_winograd:
                grads = observers.call(specs.WINOGRAD_BACKWARD, args)
            else:
                grads = gradients(*args)
        return *(g if want else None for g, want in zip(grads, wanted, strict=True)), None, None

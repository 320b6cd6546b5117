"""Deformable convolution (Dai et al., 2017) and its modulated form (Zhu et al., 2019)."""

from typing import Any

import torch
from torch import Tensor

from .deform_conv_spec import MODULATED, MODULATED_BACKWARD, PLAIN, PLAIN_BACKWARD
from .gradients import refuse_tangents, register_gradient
from .layouts import Size, pairs
from .spec import Args


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """A convolution whose taps sample the input bilinearly, each at its own offset.

    A sample off the map is zero, however far off. A NaN offset gives NaN in the outputs that use
    it. Only the gradients that are needed are computed. Under autocast the input and weight are
    lowered and the offsets are not; half-precision types are summed in float32.

    Args:
        input: ``[N, C, H, W]``, for any N, 0 too. Channels-last is the fastest layout.
        offset: ``[N, deform_groups * kH * kW * 2, outH, outW]``: ``(dy, dx)`` for each tap, in
            cells. It may have another floating type than the input.
        weight: ``[filters, C / groups, kH, kW]``, of the input's type.
        stride: As in ``conv2d``.
        padding: As in ``conv2d``.
        dilation: As in ``conv2d``.
        groups: As in ``conv2d``.
        deform_groups: How many equal runs of channels have offsets of their own.
        bias: Must be False, as in MMCV.
        im2col_step: MMCV's bound on memory. Here memory is bounded whatever its value.

    Returns:
        ``[N, filters, outH, outW]``, in the input's type and layout.
    """
    if bias is not False and bias is not None:
        raise ValueError(
            f"deform_conv2d: bias must be False, got {type(bias).__name__}. "
            "Add the bias to the result, or use modulated_deform_conv2d."
        )
    refuse_tangents("deform_conv2d", input, offset, weight)
    sizes = pairs("deform_conv2d", stride=stride, padding=padding, dilation=dilation)
    return PLAIN(input, offset, weight, *sizes, groups, deform_groups)


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """:func:`deform_conv2d` with a factor on each sample, and a bias.

    ``mask`` is ``[N, deform_groups * kH * kW, outH, outW]``, of any floating type. ``bias`` is
    ``[filters]``, of the input's type.
    """
    refuse_tangents("modulated_deform_conv2d", input, offset, mask, weight, bias)
    sizes = pairs("modulated_deform_conv2d", stride=stride, padding=padding, dilation=dilation)
    return MODULATED(input, offset, mask, weight, bias, *sizes, groups, deform_groups)


def _register_autograd(forward: Any, backward: Any, tensors: int, saved: int) -> None:
    """The first ``tensors`` arguments have gradients, which need the first ``saved`` of them."""

    def save(ctx: Any, inputs: Args, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:saved])
        ctx.settings = inputs[tensors:]

    def gradient(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[:tensors]
        grads = backward(grad_output, *ctx.saved_tensors, *ctx.settings, wanted)
        chosen = (grad if want else None for grad, want in zip(grads, wanted, strict=True))
        return (*chosen, *[None] * len(ctx.settings))

    register_gradient(forward, gradient, save)


_register_autograd(PLAIN, PLAIN_BACKWARD, tensors=3, saved=3)
_register_autograd(MODULATED, MODULATED_BACKWARD, tensors=5, saved=4)

_autocast = torch.library.Library("mmext", "FRAGMENT")


def _register_autocast(op: Any, lowered: tuple[int, ...], device: str) -> None:
    """Lower the arguments at these places. Not the offsets: bfloat16 is too coarse for them."""

    def lower(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
            return tensor
        return tensor.to(torch.get_autocast_dtype(device))

    def kernel(*args: Any) -> Tensor:
        cast = [lower(arg) if place in lowered else arg for place, arg in enumerate(args)]
        with torch.autocast(device, enabled=False):
            return op(*cast)

    _autocast.impl(op, kernel, f"Autocast{device.upper()}")


for _device in ("cpu", "cuda"):
    _register_autocast(PLAIN, (0, 2), _device)
    _register_autocast(MODULATED, (0, 3, 4), _device)

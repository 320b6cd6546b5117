"""Deformable convolution (Dai et al., 2017) and its modulated form (Zhu et al., 2019)."""

from typing import Any

from torch import Tensor

from .runtime.dispatch import register_autocast, register_gradient
from .runtime.gradients import refuse_tangents
from .runtime.layouts import Size, pairs
from .spec import Args
from .specs.deform_conv import MODULATED, MODULATED_BACKWARD, PLAIN, PLAIN_BACKWARD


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
        deform_groups: The number of channel groups that have offsets of their own.
        bias: Must be False, as in MMCV.
        im2col_step: MMCV's bound on memory. Here memory is bounded whatever its value.

    Returns:
        ``[N, filters, outH, outW]``, in the input's type and layout.

    Example:
        >>> import torch
        >>> from mmext.ops import deform_conv2d
        >>> x, weight = torch.rand(1, 4, 8, 8), torch.rand(6, 4, 3, 3)
        >>> y = deform_conv2d(x, torch.zeros(1, 18, 8, 8), weight, padding=1)
        >>> torch.allclose(y, torch.conv2d(x, weight, padding=1))
        True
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
    """:func:`deform_conv2d` with a factor on each sample, and a bias (DCNv2).

    Args:
        input: ``[N, C, H, W]``, for any N, 0 too. Channels-last is the fastest layout.
        offset: ``[N, deform_groups * kH * kW * 2, outH, outW]``: ``(dy, dx)`` for each tap, in
            cells. It may have another floating type than the input.
        mask: ``[N, deform_groups * kH * kW, outH, outW]`` factors, of any floating type.
        weight: ``[filters, C / groups, kH, kW]``, of the input's type.
        bias: ``[filters]``, of the input's type.
        stride: As in ``conv2d``.
        padding: As in ``conv2d``.
        dilation: As in ``conv2d``.
        groups: As in ``conv2d``.
        deform_groups: The number of channel groups that have offsets of their own.

    Returns:
        ``[N, filters, outH, outW]``, in the input's type and layout.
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

# Not the offsets: bfloat16 is too coarse for them.
register_autocast(PLAIN, lowered=(0, 2))
register_autocast(MODULATED, lowered=(0, 3, 4))

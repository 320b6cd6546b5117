"""The adapters of the two deformable convolutions."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from .base import Args, Call, Outputs, Written, adapter
from .detection import zeros

PLAIN = ("dH", "dW", "padH", "padW", "dilationH", "dilationW")
MODULATED = ("stride_h", "stride_w", "pad_h", "pad_w", "dilation_h", "dilation_w")


def geometry(settings: dict[str, int], *names: str) -> tuple[Any, ...]:
    """Stride, padding and dilation, each from two of ``names``, then the two group counts."""
    values = [settings[name] for name in names]
    return values[:2], values[2:4], values[4:], settings["group"], settings["deformable_group"]


def _convolution(
    weight: Tensor, settings: Args, kernel: Sequence[str], names: Sequence[str]
) -> Any:
    """The reverse of ``geometry``, with the kernel's size."""
    stride, padding, dilation, *groups = settings
    values = (*weight.shape[2:], *stride, *padding, *dilation, *groups)
    return dict(zip((*kernel, *names, "group", "deformable_group"), values, strict=True))


def _plain(weight: Tensor, settings: Args) -> dict[str, Any]:
    # A step of one image fits any batch.
    return {**_convolution(weight, settings, ("kH", "kW"), PLAIN), "im2col_step": 1}


def _modulated(weight: Tensor, settings: Args, with_bias: bool) -> dict[str, Any]:
    keywords = _convolution(weight, settings, ("kernel_h", "kernel_w"), MODULATED)
    return {**keywords, "with_bias": with_bias}


def _convolved(input: Tensor, offset: Tensor, weight: Tensor) -> Tensor:
    return input.new_zeros(len(input), len(weight), *offset.shape[2:])


def _read_plain(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *_: Tensor, **settings: int
) -> Call:
    return Call((input, offset, weight, *geometry(settings, *PLAIN)), [output])


@adapter("deform_conv_forward", "deform_conv2d", _read_plain)
def _write_plain(input: Tensor, offset: Tensor, weight: Tensor, *settings: Any) -> Written:
    buffers = (_convolved(input, offset, weight), input.new_empty(0), input.new_empty(0))
    return (input, weight, offset, *buffers), _plain(weight, settings)


def _read_plain_input(*tensors: Tensor, **settings: int) -> Call:
    input, offset, grad, grad_input, grad_offset, weight, _ = tensors
    args = (grad, input, offset, weight, *geometry(settings, *PLAIN), [True, True, False])
    return Call(args, [grad_input, grad_offset, grad.new_empty(0)])


@adapter("deform_conv_backward_input", "deform_conv2d", _read_plain_input)
def _write_plain_input(
    grad: Tensor, input: Tensor, offset: Tensor, weight: Tensor, *rest: Any
) -> Written:
    tensors = (input, offset, grad, zeros(input), zeros(offset), weight, grad.new_empty(0))
    return tensors, _plain(weight, rest[:-1])


def _read_plain_weight(*tensors: Tensor, scale: float, **settings: int) -> Call:
    input, offset, grad, grad_weight, _, _ = tensors
    if scale != 1:
        raise ValueError("mmext's operator does not scale its gradient")
    # MMCV is not given the weight, on whose values its gradient does not depend.
    args = (grad, input, offset, zeros(grad_weight), *geometry(settings, *PLAIN))
    return Call((*args, [False, False, True]), [grad.new_empty(0), grad.new_empty(0), grad_weight])


@adapter("deform_conv_backward_parameters", "deform_conv2d", _read_plain_weight)
def _write_plain_weight(
    grad: Tensor, input: Tensor, offset: Tensor, weight: Tensor, *rest: Any
) -> Written:
    tensors = (input, offset, grad, zeros(weight), grad.new_empty(0), grad.new_empty(0))
    return tensors, {**_plain(weight, rest[:-1]), "scale": 1}


def _as_read(maps: Tensor, output: Tensor) -> Tensor:
    """What MMCV reads of offsets or masks that are larger than the output: each image's start.

    DyHead and GLIP pass those of the next larger level, and their checkpoints were trained so.
    """
    size = output.shape[2:]
    if maps.dim() != 4 or maps.shape[2:] == size or any(map(operator.lt, maps.shape[2:], size)):
        return maps
    return maps.flatten(1)[:, : maps.shape[1] * size.numel()].unflatten(1, (-1, *size))


class _ModulatedBackward(Call):
    """MMCV writes the offsets' and masks' gradients where it read them, and the rest stays 0."""

    def outputs(self, result: Any) -> Outputs:
        grad_input, grad_offset, grad_mask, *rest = super().outputs(result)
        grad = self.args[0]
        return grad_input, _as_read(grad_offset, grad), _as_read(grad_mask, grad), *rest

    def write_back(self, outputs: Outputs) -> None:
        grads = list(outputs)
        for index in (1, 2):
            buffer, grad = super().outputs(None)[index], grads[index]
            if grad.shape != buffer.shape:
                unread = buffer.shape[1:].numel() - grad.shape[1:].numel()
                grads[index] = functional.pad(grad.flatten(1), (0, unread)).view(buffer.shape)
        super().write_back(tuple(grads))


def _read_modulated(*tensors: Tensor, with_bias: bool, **settings: int) -> Call:
    input, weight, bias, _, offset, mask, output, _ = tensors
    args = (
        input,
        _as_read(offset, output),
        _as_read(mask, output),
        weight,
        bias if with_bias else None,
    )
    return Call((*args, *geometry(settings, *MODULATED)), [output])


@adapter("modulated_deform_conv_forward", "modulated_deform_conv2d", _read_modulated)
def _write_modulated(
    input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any
) -> Written:
    output, empty = _convolved(input, offset, weight), input.new_empty(0)
    tensors = (input, weight, empty if bias is None else bias, empty, offset, mask, output, empty)
    return tensors, _modulated(weight, settings, bias is not None)


def _read_modulated_backward(*tensors: Tensor, with_bias: bool, **settings: int) -> Call:
    input, weight, _, _, offset, mask, _, *grads, grad = tensors
    grad_input, grad_weight, grad_bias, grad_offset, grad_mask = grads
    wanted = [True, True, True, True, with_bias]
    offset, mask = _as_read(offset, grad), _as_read(mask, grad)
    args = (grad, input, offset, mask, weight, *geometry(settings, *MODULATED), wanted)
    return _ModulatedBackward(args, [grad_input, grad_offset, grad_mask, grad_weight, grad_bias])


@adapter("modulated_deform_conv_backward", "modulated_deform_conv2d", _read_modulated_backward)
def _write_modulated_backward(
    grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, *rest: Any
) -> Written:
    *settings, wanted = rest
    bias, empty = weight.new_zeros(len(weight) * wanted[4]), input.new_empty(0)
    grads = map(zeros, (input, weight, bias, offset, mask))
    tensors = (input, weight, bias, empty, offset, mask, empty, *grads, grad)
    return tensors, _modulated(weight, tuple(settings), wanted[4])

"""Winograd's 3x3 convolution on a CPU, for ``models/layers/cpu/winograd.py``.

It is no operator of ``mmext.ops``. Its specs are in ``models/layers/cpu/specs.py``.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import ArgumentError, bad_type, bad_value, expect_shape
from ..runtime.dispatch import untraced
from ..runtime.library import Entry
from ..runtime.tensors import (
    CHANNELS_LAST,
    as_map,
    compute_type,
    dense,
    new_map,
    new_tensor,
    transpose,
)

_CONVOLVE = Entry("winograd_convolution")
_WEIGHT_GRADIENT = Entry("winograd_weight_gradient")
_REGISTRY = torch.library.Library("mmext_layers", "DEF")


def _check_map(argument: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.dim() != 4 or 0 in tensor.shape:
        raise bad_value(argument, "4-dimensional and not empty", tensor.shape)
    if tensor.dtype != compute_type(input):
        raise bad_type(argument, "float32 or float64, as all the other tensors", tensor)


def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _check_map("input", input, input)
    _check_map("weight", weight, input)
    (images, channels, height, width), filters = input.shape, weight.shape[0]
    if weight.shape != (filters, channels, 3, 3):
        raise bad_value("weight", f"of shape [filters, {channels}, 3, 3]", weight.shape)
    if bias is not None:
        expect_shape("bias", bias, (filters,))
        bias = dense(bias, input.dtype)

    # The kernel wants filters side by side, so that a vector holds one tap of several.
    taps, strides = weight, weight.stride()[1:]
    if weight.stride(0) != 1:
        rows = weight if weight.is_contiguous(memory_format=CHANNELS_LAST) else weight.contiguous()
        taps = new_tensor(weight, weight.numel())
        transpose(rows, 1, filters, 9 * channels, taps)
        strides = tuple(stride * filters for stride in rows.stride()[1:])
    pixels = as_map(input, input.dtype, CHANNELS_LAST)
    output = new_map(input, (images, filters, height, width), CHANNELS_LAST)
    shape = (images, height, width, channels, filters)
    _CONVOLVE(input, *shape, pixels, taps, *strides, bias, output, on_cpu=True)
    return output


def _weight_gradient(grad: Tensor, input: Tensor) -> Tensor:
    _check_map("input", input, input)
    _check_map("grad", grad, input)
    (images, channels, height, width), filters = input.shape, grad.shape[1]
    if grad.shape != (images, filters, height, width):
        raise bad_value("grad", f"of shape [{images}, filters, {height}, {width}]", grad.shape)
    pixels, grads = (as_map(tensor, input.dtype, CHANNELS_LAST) for tensor in (input, grad))
    result = new_map(input, (filters, channels, 3, 3), CHANNELS_LAST)
    _WEIGHT_GRADIENT(
        input, images, height, width, channels, filters, pixels, grads, result, on_cpu=True
    )
    return result


def _define(schema: str, kernel: Callable[..., Tensor]) -> None:
    def checked(*args: Any) -> Tensor:
        try:
            return kernel(*args)
        except ArgumentError as error:
            raise error.kind(f"winograd_convolution: {error}") from None

    _REGISTRY.impl(_REGISTRY.define(schema), untraced(checked), "CPU")


_define("winograd_convolution(Tensor input, Tensor weight, Tensor? bias) -> Tensor", _convolve)
_define(
    "winograd_convolution_backward_weight(Tensor grad, Tensor input) -> Tensor", _weight_gradient
)

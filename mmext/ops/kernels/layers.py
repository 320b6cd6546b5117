"""The CPU kernels behind ``models/layers/cpu``, as ``torch.ops.mmext_layers``.

They are no operators of ``mmext.ops``, and their specs are in that folder. Maps may have any
layout, and results are channels-last. No result depends on the thread count.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import ArgumentError, bad_type, bad_value, expect_choice, expect_shape
from ..runtime.dispatch import untraced
from ..runtime.library import Entry
from ..runtime.tensors import CHANNELS_LAST, as_map, compute_type, dense, new_map

# Each in the order of its enum in csrc/common/conv.h.
_METHODS = ("winograd", "direct", "depthwise")
_ACTIVATIONS = ("none", "relu", "silu")
# A window's taps must fit a chunk of csrc/direct_conv.
_GREATEST_DIRECT_SIDE = 12

_CONVOLVE = Entry("convolution")
_WEIGHT_GRADIENT = Entry("convolution_weight_gradient")
_MAX_POOL = Entry("max_pool")
_BATCH_NORM = Entry("batch_norm")
_BATCH_NORM_BACKWARD = Entry("batch_norm_backward")
_RELU_BACKWARD = Entry("relu_backward")
_REGISTRY = torch.library.Library("mmext_layers", "DEF")


def _defined(schema: str) -> Callable[[Callable[..., Any]], Any]:
    def define(kernel: Callable[..., Any]) -> Any:
        def checked(*args: Any) -> Any:
            try:
                return kernel(*args)
            except ArgumentError as error:
                raise error.kind(f"{kernel.__name__}: {error}") from None

        _REGISTRY.impl(_REGISTRY.define(kernel.__name__ + schema), untraced(checked), "CPU")
        return getattr(torch.ops.mmext_layers, kernel.__name__).default

    return define


def _check_map(argument: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.dim() != 4 or not tensor.numel():
        raise bad_value(argument, "4-dimensional and not empty", tensor.shape)
    if tensor.dtype is not compute_type(like):
        raise bad_type(argument, "float32 or float64, as all the other tensors", tensor)


def _map(argument: str, tensor: Tensor) -> Tensor:
    _check_map(argument, tensor, tensor)
    return as_map(tensor, tensor.dtype, CHANNELS_LAST)


def _map_like(argument: str, tensor: Tensor | None, like: Tensor) -> Tensor | None:
    if tensor is None:
        return None
    expect_shape(argument, tensor, like.shape)
    return as_map(tensor, like.dtype, CHANNELS_LAST)


def _per_channel(argument: str, tensor: Tensor | None, like: Tensor) -> Tensor | None:
    if tensor is None:
        return None
    expect_shape(argument, tensor, like.shape[1:2])
    return dense(tensor, like.dtype)


def _number(argument: str, value: str, choices: tuple[str, ...]) -> int:
    expect_choice(argument, value, *choices)
    return choices.index(value)


def _window(input: Tensor, filters: int, side: int, stride: int, padding: int) -> tuple[int, ...]:
    """The fields of ``Window``."""
    images, channels, height, width = input.shape
    if min(side, stride) < 1 or not 0 <= padding < side or min(height, width) + 2 * padding < side:
        raise bad_value("side, stride and padding", "fit for the map", (side, stride, padding))
    out = (height + 2 * padding - side) // stride + 1, (width + 2 * padding - side) // stride + 1
    return images, height, width, channels, *out, filters, side, stride, padding


def _filter_window(
    input: Tensor, weight: Tensor, method: str, stride: int, padding: int
) -> tuple[int, ...]:
    """The method's number, and then its window."""
    _check_map("weight", weight, input)
    (filters, _, side, _), channels = weight.shape, input.size(1)
    shape = (channels, 1, side, side) if method == "depthwise" else (filters, channels, side, side)
    expect_shape("weight", weight, shape)
    if method == "winograd" and (side, stride, padding) != (3, 1, 1):
        raise bad_value("side, stride and padding", "3, 1 and 1", (side, stride, padding))
    if method == "direct" and side > _GREATEST_DIRECT_SIDE:
        raise bad_value("weight", f"at most {_GREATEST_DIRECT_SIDE} taps wide", weight.shape)
    return _number("method", method, _METHODS), *_window(input, filters, side, stride, padding)


def _result(input: Tensor, window: tuple[int, ...]) -> Tensor:
    *_, height, width, filters, _, _, _ = window
    return new_map(input, (len(input), filters, height, width), CHANNELS_LAST)


@_defined(
    "(Tensor input, Tensor weight, str method, int stride, int padding, Tensor? scale, "
    "Tensor? shift, Tensor? residual, str activation) -> Tensor"
)
def convolution(
    input: Tensor,
    weight: Tensor,
    method: str,
    stride: int,
    padding: int,
    scale: Tensor | None,
    shift: Tensor | None,
    residual: Tensor | None,
    activation: str,
) -> Tensor:
    """``activation(conv2d(input, weight) * scale + shift + residual)``."""
    input = _map("input", input)
    window = _filter_window(input, weight, method, stride, padding)
    output = _result(input, window)
    epilogue = (
        _per_channel("scale", scale, output),
        _per_channel("shift", shift, output),
        _map_like("residual", residual, output),
        _number("activation", activation, _ACTIVATIONS),
    )
    filters = weight, 0, *weight.stride(), None
    _CONVOLVE(input, *window, input, *filters, *epilogue, output, on_cpu=True)
    return output


@_defined("(Tensor grad, Tensor weight, str method, int padding, Tensor? scale) -> Tensor")
def convolution_backward_input(
    grad: Tensor, weight: Tensor, method: str, padding: int, scale: Tensor | None
) -> Tensor:
    """For a stride of 1. It is a convolution too, whose filters are read backwards."""
    grad = _map("grad", grad)
    turned = weight if method == "depthwise" else weight.transpose(0, 1)
    last = weight.size(-1) - 1
    window = _filter_window(grad, turned, method, 1, last - padding)
    by_filter, by_channel, y, x = turned.stride()
    scale = _per_channel("scale", scale, grad)
    filters = weight, last * (y + x), by_filter, by_channel, -y, -x, scale
    result = _result(grad, window)
    _CONVOLVE(grad, *window, grad, *filters, None, None, None, 0, result, on_cpu=True)
    return result


@_defined(
    "(Tensor grad, Tensor input, Tensor weight, str method, int stride, int padding) -> Tensor"
)
def convolution_backward_weight(
    grad: Tensor, input: Tensor, weight: Tensor, method: str, stride: int, padding: int
) -> Tensor:
    """Only the weight's shape and layout are read, which its gradient shares."""
    input, grad = _map("input", input), _map("grad", grad)
    window = _filter_window(input, weight, method, stride, padding)
    _check_map("grad", grad, input)
    expect_shape("grad", grad, (len(input), len(weight), *window[5:7]))
    result = torch.empty_like(weight)
    _WEIGHT_GRADIENT(input, *window, input, grad, result, *result.stride(), on_cpu=True)
    return result


@_defined("(Tensor input, int side, int stride, int padding) -> Tensor")
def max_pool(input: Tensor, side: int, stride: int, padding: int) -> Tensor:
    input = _map("input", input)
    window = _window(input, input.size(1), side, stride, padding)
    output = _result(input, window)
    _MAX_POOL(input, *window, input, output, on_cpu=True)
    return output


def _matrix(map: Tensor) -> tuple[int, int]:
    return map.numel() // map.size(1), map.size(1)


def _norm(input: Tensor, weight: Tensor, bias: Tensor, eps: float, activation: str) -> Any:
    """The fields of ``Shape`` and of ``Norm``."""
    affine = _per_channel("weight", weight, input), _per_channel("bias", bias, input)
    return *_matrix(input), *affine, eps, _number("activation", activation, _ACTIVATIONS)


@_defined(
    "(Tensor input, Tensor weight, Tensor bias, Tensor? residual, float eps, str activation) "
    "-> (Tensor, Tensor)"
)
def batch_norm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    eps: float,
    activation: str,
) -> tuple[Tensor, Tensor]:
    """``activation(batch_norm(input) + residual)``, and the batch's means and variances."""
    input = _map("input", input)
    output = new_map(input, input.shape, CHANNELS_LAST)
    statistics = input.new_empty(2, input.size(1))
    norm, residual = (
        _norm(input, weight, bias, eps, activation),
        _map_like("residual", residual, input),
    )
    _BATCH_NORM(input, *norm, input, residual, output, statistics, on_cpu=True)
    return output, statistics


@_defined(
    "(Tensor grad, Tensor input, Tensor? output, Tensor statistics, Tensor weight, Tensor bias, "
    "float eps, str activation, bool with_residual) -> (Tensor, Tensor, Tensor)"
)
def batch_norm_backward(
    grad: Tensor,
    input: Tensor,
    output: Tensor | None,
    statistics: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    activation: str,
    with_residual: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, of any residual, and of the bias above that of the weight."""
    input = _map("input", input)
    if (activation == "relu" and output is None) or (activation == "silu" and with_residual):
        raise bad_value("activation", "ReLU with an output, or SiLU without a residual", activation)
    expect_shape("statistics", statistics, (2, input.size(1)))
    maps = _map_like("grad", grad, input), input, _map_like("output", output, input)
    of_input, of_affine = (
        new_map(input, input.shape, CHANNELS_LAST),
        input.new_empty(2, input.size(1)),
    )
    of_sum = new_map(input, input.shape, CHANNELS_LAST) if with_residual else of_input
    norm, statistics = _norm(input, weight, bias, eps, activation), dense(statistics, input.dtype)
    _BATCH_NORM_BACKWARD(input, *norm, *maps, statistics, of_sum, of_input, of_affine, on_cpu=True)
    return of_input, of_sum if with_residual else input.new_empty(0), of_affine


@_defined("(Tensor grad, Tensor? output) -> (Tensor, Tensor)")
def relu_backward(grad: Tensor, output: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gradient before a ReLU, and its sum by channel. Without an ``output``, only the sum."""
    grad = _map("grad", grad)
    output, sums = _map_like("output", output, grad), grad.new_empty(grad.size(1))
    masked = None if output is None else new_map(grad, grad.shape, CHANNELS_LAST)
    _RELU_BACKWARD(grad, *_matrix(grad), grad, output, masked, sums, on_cpu=True)
    return grad.new_empty(0) if masked is None else masked, sums

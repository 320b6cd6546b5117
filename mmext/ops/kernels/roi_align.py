"""RoIAlign, horizontal and rotated."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..runtime.checks import bad_value, expect_choice, expect_floating
from ..runtime.dispatch import define
from ..runtime.library import Entry
from ..runtime.tensors import compute_type, new_tensor
from .roi import RoICall

FORWARD = Entry("roi_align")
BACKWARD = Entry("roi_align_backward")
_MOST_SAMPLES = 1024


def checked_settings(
    ratio: int, aligned: bool, clockwise: bool, ratio_name: str = "sampling_ratio"
) -> tuple[Any, ...]:
    if ratio > _MOST_SAMPLES:
        raise bad_value(ratio_name, f"at most {_MOST_SAMPLES}", ratio)
    # MMCV takes any ratio that is not positive for the adaptive one.
    return max(ratio, 0), aligned, clockwise


def checked_points(call: RoICall, argument: str, points: Tensor, grad_output: Tensor) -> Tensor:
    call.expect_pooled(argument, points, 2 * call.channels)
    expect_floating(argument, points)
    return call.to_layout(points, compute_type(grad_output))


@define(
    "roi_align(Tensor input, Tensor rois, int[2] output_size, float spatial_scale, "
    "int sampling_ratio, str pool_mode, bool aligned) -> (Tensor, Tensor)",
    differentiable=True,
)
def horizontal(
    input: Tensor,
    rois: Tensor,
    bins: Sequence[int],
    scale: float,
    ratio: int,
    mode: str,
    aligned: bool,
) -> tuple[Tensor, Tensor]:
    call = RoICall.for_forward(5, input, rois, bins)
    settings = checked_settings(ratio, aligned, False)
    expect_choice("pool_mode", mode, "avg", "max")
    dtype = compute_type(input)
    points = call.new_pooled(2 * call.channels, dtype) if mode == "max" else None
    output = call.forward([input], [scale], FORWARD, *settings, points, call.workspace())
    return output, new_tensor(input, 0, dtype=dtype) if points is None else points


@define(
    "roi_align_backward(Tensor grad_output, Tensor rois, Tensor? points, SymInt[] input_size, "
    "bool channels_last, float spatial_scale, int sampling_ratio, bool aligned) -> Tensor"
)
def horizontal_backward(
    grad_output: Tensor,
    rois: Tensor,
    points: Tensor | None,
    size: Sequence[int],
    channels_last: bool,
    scale: float,
    ratio: int,
    aligned: bool,
) -> Tensor:
    call = RoICall.for_backward(5, grad_output, rois, size, channels_last)
    settings = checked_settings(ratio, aligned, False)
    if points is not None:
        points = checked_points(call, "points", points, grad_output)
    rest = (*settings, points, call.workspace())
    return call.backward(
        grad_output, [size], [scale], BACKWARD, *rest, of_maximum=points is not None
    )[0]


@define(
    "roi_align_rotated(Tensor input, Tensor rois, int[2] output_size, float spatial_scale, "
    "int sampling_ratio, bool aligned, bool clockwise) -> Tensor",
    differentiable=True,
)
def rotated(
    input: Tensor, rois: Tensor, bins: Sequence[int], scale: float, *settings: Any
) -> Tensor:
    call = RoICall.for_forward(6, input, rois, bins)
    return call.forward(
        [input], [scale], FORWARD, *checked_settings(*settings), None, call.workspace()
    )


@define(
    "roi_align_rotated_backward(Tensor grad_output, Tensor rois, SymInt[] input_size, "
    "bool channels_last, float spatial_scale, int sampling_ratio, bool aligned, bool clockwise) "
    "-> Tensor"
)
def rotated_backward(
    grad_output: Tensor,
    rois: Tensor,
    size: Sequence[int],
    channels_last: bool,
    scale: float,
    *settings: Any,
) -> Tensor:
    call = RoICall.for_backward(6, grad_output, rois, size, channels_last)
    rest = (*checked_settings(*settings), None, call.workspace())
    return call.backward(grad_output, [size], [scale], BACKWARD, *rest)[0]

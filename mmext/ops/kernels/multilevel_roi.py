"""The RoI operators on a pyramid. Each level after the first is an optional argument of its own,
since the hooks, the fallback and the saved calls take tensors and not lists of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import (
    bad_value,
    expect_choice,
    expect_floating,
    expect_integers,
    expect_shape,
)
from ..runtime.dispatch import define
from ..runtime.tensors import compute_type, dense, new_tensor
from . import roi_align, roi_pool
from .roi import MOST_LEVELS, RoICall, expect_map_size

METHODS = ("align", "align_max", "align_rotated", "pool", "pool_torchvision")
_SETTINGS = "float[] spatial_scales, str method, int sampling_ratio, bool aligned, bool clockwise"
_COARSER = ", ".join(f"Tensor? input{level}" for level in range(1, MOST_LEVELS))


def _columns(method: str) -> int:
    expect_choice("method", method, *METHODS)
    return 6 if method == "align_rotated" else 5


def _checked_levels(call: RoICall, levels: Tensor, scales: Sequence[float], count: int) -> Tensor:
    if len(scales) != count:
        raise bad_value("spatial_scales", f"{count} numbers, one for each level", scales)
    expect_shape("levels", levels, (call.count,), ", with one for each RoI")
    expect_integers("levels", levels)
    return dense(levels, torch.int64)


@define(
    "multilevel_roi_extract(Tensor input, Tensor rois, Tensor levels, int[2] output_size, "
    f"{_SETTINGS}, {_COARSER}) -> (Tensor, Tensor)",
    differentiable=True,
)
def forward(
    input: Tensor,
    rois: Tensor,
    levels: Tensor,
    bins: Sequence[int],
    scales: Sequence[float],
    method: str,
    ratio: int,
    aligned: bool,
    clockwise: bool,
    *coarser: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The second result records the maxima, as RoIAlign's points or RoIPool's indices do."""
    call = RoICall.for_forward(_columns(method), input, rois, bins)
    inputs = [input]
    for number, level in enumerate(coarser, 1):
        if level is not None:
            expect_map_size(f"input{number}", level.shape)
            expect_floating(f"input{number}", level)
            shape = (*input.shape[:2], *level.shape[2:])
            expect_shape(f"input{number}", level, shape, ", with the first level's N and C")
            inputs.append(level)
    levels = _checked_levels(call, levels, scales, len(inputs))

    if method.startswith("pool"):
        cells = call.new_pooled(call.channels, torch.int32)
        rest: tuple[Any, ...] = (method == "pool_torchvision", cells)
        return call.forward(inputs, scales, roi_pool.FORWARD, *rest, levels=levels), cells
    dtype = compute_type(input)
    points = call.new_pooled(2 * call.channels, dtype) if method == "align_max" else None
    rest = (*roi_align.checked_settings(ratio, aligned, clockwise), points, call.workspace())
    output = call.forward(inputs, scales, roi_align.FORWARD, *rest, levels=levels)
    return output, new_tensor(input, 0, dtype=dtype) if points is None else points


@define(
    "multilevel_roi_extract_backward(Tensor grad_output, Tensor rois, Tensor levels, "
    f"Tensor? record, SymInt[] input_sizes, bool channels_last, {_SETTINGS}) "
    f"-> ({', '.join(['Tensor'] * MOST_LEVELS)})"
)
def backward(
    grad_output: Tensor,
    rois: Tensor,
    levels: Tensor,
    record: Tensor | None,
    input_sizes: Sequence[int],
    channels_last: bool,
    scales: Sequence[float],
    method: str,
    *settings: Any,
) -> tuple[Tensor, ...]:
    """``input_sizes`` has four numbers a level. An absent level's gradient has no elements."""
    call = RoICall.for_backward(_columns(method), grad_output, rois, input_sizes[:4], channels_last)
    sizes = split_sizes(input_sizes)
    if len(sizes) > MOST_LEVELS or any(size[:2] != sizes[0][:2] for size in sizes):
        raise bad_value("input_sizes", f"of up to {MOST_LEVELS} levels with one N and C", sizes)
    for size in sizes:
        expect_map_size("each level", size)
    levels = _checked_levels(call, levels, scales, len(sizes))
    of_maximum = method not in ("align", "align_rotated")
    if of_maximum != (record is not None):
        expected = "a tensor" if of_maximum else "None"
        raise bad_value(
            "record", f"{expected} for '{method}'", None if record is None else record.shape
        )

    if record is not None and method.startswith("pool"):
        entry = roi_pool.BACKWARD
        rest: tuple[Any, ...] = (roi_pool.checked_indices(call, "record", record),)
    else:
        if record is not None:
            record = roi_align.checked_points(call, "record", record, grad_output)
        entry, rest = roi_align.BACKWARD, (*roi_align.checked_settings(*settings), record)
    grads = call.backward(
        grad_output,
        sizes,
        scales,
        entry,
        *rest,
        call.workspace(),
        levels=levels,
        of_maximum=of_maximum,
    )
    return *grads, *(grad_output.new_empty(0) for _ in range(MOST_LEVELS - len(grads)))


def split_sizes(input_sizes: Sequence[int]) -> list[Sequence[int]]:
    return [input_sizes[start : start + 4] for start in range(0, len(input_sizes), 4)]

"""What MMCV's kernels may do otherwise than mmext's references, without being wrong.

MMCV works out positions in the type of its tensors, where the references use float64. That moves
every result a little, and puts a few on the other side of a jump.
"""

import dataclasses
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mmext.ops.accuracy import measure
from mmext.ops.observers import as_tuple
from mmext.ops.spec import Args, OpSpec, Outputs, Pair

from ..mmcv_ext.detection import points_on_map

# A float32 position some hundred cells from the origin is off by 1e-5 of a cell, and a plain
# float32 sum over a map by as much of itself.
LEEWAY = 1e-4


def with_leeway(spec: OpSpec) -> OpSpec:
    """mmext's spec of an operator, fitted to MMCV's kernel of it."""
    for adapt in _ADAPTERS.get(spec.name, ()):
        spec = adapt(spec)
    return spec


def _coarser(spec: OpSpec) -> OpSpec:
    def compare(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
        return [p._replace(least_threshold=LEEWAY) for p in spec.compare(args, actual, expected)]

    return dataclasses.replace(spec, compare=compare)


def _nudged(rois: Tensor) -> list[Tensor]:
    """The RoIs, moved and resized in each diagonal direction by a few roundings of their type."""
    step = 2 * torch.finfo(rois.dtype).eps * rois[:, 1:5].double().abs().amax(1, keepdim=True)
    # A rotated RoI has its centre first, and a horizontal one its near corner.
    first, second = (2, 1) if rois.shape[1] == 6 else (1, 2)
    return [
        rois
        + step
        * step.new_tensor([0, first * x, first * y, second * x, second * y, 0][: rois.shape[1]])
        for x, y in itertools.product((1, -1), repeat=2)
    ]


def _roi_jumps(spec: OpSpec) -> OpSpec:
    """A rounding can change a bin's cells or number of samples, or take a sample off the map.

    So where a call fails, each element may be off by twice what such roundings do to the
    reference. That takes four more runs of it, which a call that passes is spared.
    """

    def compare(args: Args, actual: Outputs, expected: Outputs) -> Sequence[Pair]:
        pairs = spec.compare(args, actual, expected)
        if all(measure(pair, inputs=args).passed for pair in pairs):
            return pairs
        others = [as_tuple(spec.reference(args[0], rois, *args[2:])) for rois in _nudged(args[1])]
        nearest = []
        for a, b, *nudged in zip(actual, expected, *others, strict=True):
            reach = 2 * (torch.stack(nudged) - b).abs().amax(0).nan_to_num(0, 0, 0)
            nearest.append(a.to(b).where((a - b).abs() <= reach, b) if a.shape == b.shape else b)
        return spec.compare(args, actual, tuple(nearest))

    return dataclasses.replace(spec, compare=compare)


def _unclamped_points(spec: OpSpec) -> OpSpec:
    """MMCV records a maximum's point before moving it onto the map, and marks a bin without
    samples by a hugely negative maximum, where mmext gives 0."""

    def compare(args: Args, actual: Outputs, expected: Outputs) -> Sequence[Pair]:
        values, points = actual
        if points.numel():
            ys, xs = points.chunk(2, 1)
            values = values.masked_fill((ys == -1) & (xs == -1) & (values <= -10000), 0)
            points = points_on_map(ys, xs)
        return spec.compare(args, (values, points), expected)

    def reference(grad: Tensor, rois: Tensor, points: Tensor | None, *rest: Any) -> Any:
        points = None if points is None else points_on_map(*points.chunk(2, 1))
        return spec.reference(grad, rois, points, *rest)

    if spec.direction == "forward":
        return dataclasses.replace(spec, compare=compare)
    return dataclasses.replace(spec, reference=reference)


def _rounded_offsets(spec: OpSpec) -> OpSpec:
    """Give the reference the positions that MMCV samples at: cell plus offset, rounded.

    Offsets start at zero and stay tiny for a while. Rounding puts a tiny negative one back on the
    cell's border, where its gradient jumps.
    """
    backward, modulated = spec.direction == "backward", spec.name.startswith("modulated")
    place = 1 + backward

    def reference(*args: Any) -> Any:
        offset, kernel = args[place], args[place + 1 + modulated].shape[2:]
        stride, padding, dilation, _, groups = args[: len(args) - backward][-5:]
        shifts = offset.reshape(len(offset), groups, *kernel, 2, *offset.shape[2:]).unbind(4)
        rounded = []
        for axis, shift in enumerate(shifts):
            taps = torch.arange(kernel[axis], device=offset.device) * dilation[axis] - padding[axis]
            steps = torch.arange(offset.shape[2 + axis], device=offset.device) * stride[axis]
            cells = taps.view(-1, *[1] * (3 - axis)) + steps.view(-1, *[1] * (1 - axis))
            rounded.append((cells + shift).double() - cells)
        offset = torch.stack(rounded, 4).reshape(offset.shape)
        return spec.reference(*args[:place], offset, *args[place + 1 :])

    return dataclasses.replace(spec, reference=reference)


def _any_tie_order(spec: OpSpec) -> OpSpec:
    """MMCV's sort is not stable. Among equal scores, the boxes that it kept count as the first."""

    def shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
        scores, keep = args[1], outputs[0]
        turn = torch.full_like(scores, len(scores), dtype=torch.int64)
        real = keep[(keep >= 0) & (keep < len(scores))]
        turn[real] = torch.arange(len(real), device=turn.device)
        order = turn.argsort(stable=True)
        order = order[scores[order].argsort(descending=True, stable=True)]
        args = (args[0], -order.argsort().float(), *args[2:])
        return (args, outputs) if spec.shrink is None else spec.shrink(args, outputs, rng)

    return dataclasses.replace(spec, shrink=shrink)


_ADAPTERS: dict[str, Sequence[Callable[[OpSpec], OpSpec]]] = {
    "box_iou_rotated": [_coarser],
    "deform_conv2d": [_coarser, _rounded_offsets],
    "modulated_deform_conv2d": [_coarser, _rounded_offsets],
    "nms": [_any_tie_order],
    "nms_rotated": [_any_tie_order],
    "roi_align": [_coarser, _roi_jumps, _unclamped_points],
    "roi_align_rotated": [_coarser, _roi_jumps],
    "roi_pool": [_roi_jumps],
}

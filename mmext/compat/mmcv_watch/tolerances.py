"""How far MMCV's kernels may differ from mmext's references without being wrong.

MMCV works out positions in the type of its tensors, where the references use float64. That moves
every result a little, and puts a few on the other side of a discontinuity.
"""

import dataclasses
import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mmext.ops.runtime.accuracy import measure
from mmext.ops.runtime.observers import as_tuple
from mmext.ops.spec import Args, OpSpec, Outputs, Pair

from ..mmcv_ext.direct import points_on_map
from .underflow import with_underflow

# A float32 position some hundred cells from the origin is off by 1e-5 of a cell, and a plain
# float32 sum over a map by as much of itself.
TOLERANCE = 1e-4

Adjustment = Callable[[OpSpec], OpSpec]


def with_tolerances(spec: OpSpec) -> OpSpec:
    """mmext's spec of an operator, with the tolerances that MMCV's kernel needs."""
    for adjust in _ADJUSTMENTS.get(spec.name, ()):
        spec = adjust(spec)
    return with_underflow(spec)


def _replace_arg(args: Args, place: int, value: Any) -> Args:
    return (*args[:place], value, *args[place + 1 :])


def _loosened(spec: OpSpec) -> OpSpec:
    def compare(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
        pairs = spec.compare(args, actual, expected)
        return [p if p.rule == "exact" else p._replace(least_threshold=TOLERANCE) for p in pairs]

    return dataclasses.replace(spec, compare=compare)


def _discontinuous(place: int, *moves: str) -> Adjustment:
    """A rounding can change a bin's cells or number of samples, or take a point over a border.

    So where a call fails, each element may be off by twice what such roundings do to the
    reference. That takes four more runs of it, which a call that passes is spared.

    Args:
        place: Which argument has the positions, as rows.
        moves: How each column is perturbed: ``'x'`` or ``'y'`` by one rounding error along that
            axis, ``'xx'`` or ``'yy'`` by two, and ``''`` not at all.
    """

    def perturbed(rows: Tensor, x: int, y: int) -> Tensor:
        signs = rows.new_tensor([x * move.count("x") + y * move.count("y") for move in moves])
        size = (rows * signs.sign()).abs().amax(-1, keepdim=True)
        return rows + 2 * torch.finfo(rows.dtype).eps * size.double() * signs

    def adjust(spec: OpSpec) -> OpSpec:
        def compare(args: Args, actual: Outputs, expected: Outputs) -> Sequence[Pair]:
            pairs = spec.compare(args, actual, expected)
            if all(measure(pair, inputs=args).passed for pair in pairs):
                return pairs
            others = [
                as_tuple(spec.reference(*_replace_arg(args, place, perturbed(args[place], x, y))))
                for x, y in itertools.product((1, -1), repeat=2)
            ]
            nearest = []
            for a, b, *near in zip(actual, expected, *others, strict=True):
                allowance = 2 * (torch.stack(near) - b).abs().amax(0).nan_to_num(0, 0, 0)
                alike = a.shape == b.shape
                nearest.append(a.to(b).where((a - b).abs() <= allowance, b) if alike else b)
            return spec.compare(args, actual, tuple(nearest))

        return dataclasses.replace(spec, compare=compare)

    return adjust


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
        return spec.reference(*_replace_arg(args, place, offset))

    return dataclasses.replace(spec, reference=reference)


def _rounded_steps(spec: OpSpec) -> OpSpec:
    """RiRoIAlign jumps at each whole step of orientation, and MMCV rounds a right angle to one."""

    def reference(*args: Any) -> Any:
        rois, orientations = args[1].to(torch.float64, copy=True), args[-2]
        # Rounded to the features' type, since perturbed RoIs come in float64.
        steps = (rois[:, 5] * orientations / math.tau).to(args[0].dtype).double()
        rois[:, 5] = (steps + 1e-12) * math.tau / orientations
        return spec.reference(*_replace_arg(args, 1, rois))

    return dataclasses.replace(spec, reference=reference)


def _rounded_locations(spec: OpSpec) -> OpSpec:
    """Attention starts with its samples on cells' centres, where their gradient jumps."""
    return _discontinuous(3 + (spec.direction == "backward"), "x", "y")(spec)


def _keep_ranks(scores: Tensor, keep: Tensor) -> Tensor:
    """Each kept box's index in ``keep``. A suppressed box gets ``len(keep)``."""
    keep = keep[(keep >= 0) & (keep < len(scores))]
    ranks = torch.full_like(scores, len(keep), dtype=torch.int64)
    ranks[keep] = torch.arange(len(keep), device=ranks.device)
    return ranks


def _any_tie_order(spec: OpSpec) -> OpSpec:
    """MMCV's sort is not stable. Among equal scores, the boxes that it kept count as the first."""

    def ranked(args: Args, keep: Tensor) -> Args:
        order = _keep_ranks(args[1], keep).argsort(stable=True)
        order = order[(-args[1][order]).argsort(stable=True)]
        return _replace_arg(args, 1, -order.argsort().float())

    def shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
        args = ranked(args, outputs[0])
        return (args, outputs) if spec.shrink is None else spec.shrink(args, outputs, rng)

    def compare(args: Args, actual: Outputs, expected: Outputs) -> Sequence[Pair]:
        # Where the results differ, the operator's own comparison runs the reference again.
        return spec.compare(ranked(args, actual[0]), actual, expected)

    return dataclasses.replace(spec, shrink=shrink, compare=compare)


def _any_near_tie_order(spec: OpSpec) -> OpSpec:
    """Soft-NMS's lowered scores are rounded too, so MMCV's choice among near ties is followed."""

    def compare(args: Args, actual: Outputs, expected: Outputs) -> Sequence[Pair]:
        if not torch.equal(actual[0], expected[0]):
            ranks = _keep_ranks(args[1], actual[0]).double()
            tie_bias = TOLERANCE / 2 * (0.5 - ranks / max(len(actual[0]), 1))
            # The last that was kept must not sink below min_score, nor the others rise above it.
            tie_bias = tie_bias.where(ranks == len(actual[0]), tie_bias + TOLERANCE / 4)
            expected = spec.reference(*_replace_arg(args, 1, args[1] + args[1].abs() * tie_bias))
        return spec.compare(args, actual, expected)

    return dataclasses.replace(spec, compare=compare)


_UPRIGHT_ROIS = _discontinuous(1, "", "x", "y", "xx", "yy")
_ROTATED_ROIS = _discontinuous(1, "", "xx", "yy", "x", "y", "")
_ADJUSTMENTS: dict[str, Sequence[Adjustment]] = {
    "box_iou_quadri": [_loosened],
    "box_iou_rotated": [_loosened],
    "convex_giou": [_loosened],
    "convex_iou": [_loosened],
    "deform_conv2d": [_loosened, _rounded_offsets],
    "min_area_polygons": [_loosened],
    "modulated_deform_conv2d": [_loosened, _rounded_offsets],
    "ms_deform_attn": [_loosened, _rounded_locations],
    "nms": [_any_tie_order],
    "nms_quadri": [_any_tie_order],
    "nms_rotated": [_any_tie_order],
    "points_in_polygons": [_discontinuous(0, "x", "y")],
    "riroi_align_rotated": [_loosened, _rounded_steps, _ROTATED_ROIS],
    "roi_align": [_loosened, _UPRIGHT_ROIS, _unclamped_points],
    "roi_align_rotated": [_loosened, _ROTATED_ROIS],
    "roi_pool": [_UPRIGHT_ROIS],
    "rotated_feature_align": [_loosened, _discontinuous(1, "yy", "xx", "", "", "")],
    "sigmoid_focal_loss": [_loosened],
    "soft_nms": [_loosened, _any_near_tie_order],
}

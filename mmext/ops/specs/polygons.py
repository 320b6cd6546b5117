"""The shapes and specs of the operators on quadrilaterals and point sets."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..box_iou_rotated import shrink_pairs
from ..runtime.dispatch import operator, register_fake
from ..runtime.gradients import gradients_by_autograd
from ..runtime.registry import register_spec
from ..spec import Args, Cost, Outputs, Pair, by_rule, nbytes, pick
from . import polygon_reference as reference
from .samples import Draw

# Four comparisons are all that a distant pair needs.
FLOPS_PER_PAIR = 4
# Each point's side of the line that splits the hull in two, and its turn on one half.
_FLOPS_PER_HULL = 9 * 2 * 7
_CHECKED_ROWS = 256


def result_type(*args: Any) -> torch.dtype:
    wide = any(isinstance(arg, Tensor) and arg.dtype == torch.float64 for arg in args)
    return torch.float64 if wide else torch.float32


def _shrink_rows(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    rows = pick(len(args[0]), _CHECKED_ROWS, rng)
    return tuple(arg[rows] for arg in args), tuple(output[rows] for output in outputs)


def _register(
    name: str,
    shapes: Callable[..., list[list[int]]],
    flops: Callable[..., int],
    dtype: Callable[..., torch.dtype] = result_type,
    **fields: Any,
) -> Any:
    """``shapes``, ``flops`` and ``dtype`` take the operator's arguments."""

    def fake(*args: Any) -> Tensor | Outputs:
        results = tuple(args[0].new_empty(shape, dtype=dtype(*args)) for shape in shapes(*args))
        return results if len(results) > 1 else results[0]

    def cost(*args: Any) -> Cost:
        written = sum(torch.Size(shape).numel() for shape in shapes(*args)) * dtype(*args).itemsize
        return Cost(nbytes(*(a for a in args if isinstance(a, Tensor))) + written, flops(*args))

    register_fake(operator(name), fake)
    return register_spec(operator(name), cost=cost, **fields)


def _pairs(first: Tensor, second: Tensor, mode: str = "", aligned: bool = False) -> list[list[int]]:
    return [[first.shape[0]] if aligned else [first.shape[0], second.shape[0]]]


def _pair_flops(*args: Any) -> int:
    return torch.Size(_pairs(*args)[0]).numel() * FLOPS_PER_PAIR


def _degenerate(rows: Tensor) -> Tensor:
    """Makes the first rows a single point, a line, and a shape with a repeated point."""
    rows[0], rows[1, 1::2], rows[2, 2:4] = 50, rows[1, 0::2], rows[2, :2]
    return rows


def _broken(rows: Tensor) -> Tensor:
    rows[-1, 0], rows[-2, -1] = torch.nan, torch.inf
    return rows


def _quadri_samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device)
    yield draw.quadrilaterals(19), draw.point_sets(37, 4), "iou", False
    yield draw.point_sets(70, 4), draw.quadrilaterals(70), "iof", True
    yield draw.quadrilaterals(41), draw.quadrilaterals(1), "iof", False
    yield draw.quadrilaterals(0), draw.quadrilaterals(3), "iou", False
    odd = _broken(_degenerate(draw.quadrilaterals(7)))
    yield odd, odd, "iou", False


def _point_samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device)
    yield draw.uniform(0, 100, 50, 2), draw.point_sets(37, 4)
    # On a coarse grid, many points lie on outlines.
    yield _broken(draw.uniform(0, 4, 40, 2).round()), _broken(draw.uniform(0, 4, 20, 8).round())
    yield draw.uniform(0, 100, 3, 2), draw.quadrilaterals(0)


def _set_samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device)
    yield (draw.point_sets(5),)
    yield (_degenerate(draw.uniform(0, 3, 70, 18).round()),)
    yield (draw.point_sets(0),)


def _hull_samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device)
    yield draw.point_sets(37), draw.quadrilaterals(19)
    grid = _broken(_degenerate(draw.uniform(0, 3, 12, 18).round()))
    yield grid, _broken(draw.uniform(0, 3, 9, 8).round())
    yield draw.point_sets(0), draw.quadrilaterals(3)


def _giou_samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device)
    yield draw.point_sets(70), draw.point_sets(70, 4)
    yield _degenerate(draw.point_sets(12)), _degenerate(draw.quadrilaterals(12)).roll(6, 0)
    yield draw.point_sets(0), draw.quadrilaterals(0)


def _rectangles(pointsets: Tensor, near: Tensor | None = None) -> Tensor:
    """Of rectangles that are equally small, the first, or the one closest to ``near``."""
    candidates, smallest = reference.smallest_rectangles(pointsets)
    distances = 0 if near is None else (candidates - near[:, None]).abs().amax(2).nan_to_num()
    chosen = torch.where(smallest, distances, torch.inf).argmin(1)
    return candidates.take_along_dim(chosen[:, None, None], 1)[:, 0]


def _compare_rectangles(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
    return [Pair(actual[0], _rectangles(args[0], near=actual[0]))]


def _giou_gradient(pointsets: Tensor, polygons: Tensor) -> Tensor:
    ones = pointsets.new_ones(len(pointsets))
    inputs = [pointsets, polygons]
    return gradients_by_autograd(reference.generalized_iou, inputs, ones, [True, False])[0]


def _giou(pointsets: Tensor, polygons: Tensor) -> Outputs:
    values = reference.generalized_iou(pointsets, polygons)
    return values, _giou_gradient(pointsets, polygons).where(~values.isnan()[:, None], torch.nan)


def _compare_giou(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
    """At a non-differentiable point, any finite gradient is accepted."""
    pointsets, polygons = args
    both = torch.cat([pointsets.double(), polygons.double()], 1).unflatten(1, (13, 2))
    size = (both - both[:, :1]).abs().amax((1, 2))[:, None]
    kinks = reference.not_differentiable(lambda x: _giou_gradient(x, polygons), pointsets, size)
    # Of repeated points one always steps outwards, which hides the kink at a shared corner.
    kinks |= (both[:, :9, None] == both[:, None, 9:]).all(3).flatten(1).any(1)
    gradient = actual[1].where(kinks[:, None] & actual[1].isfinite(), expected[1])
    return [Pair(actual[0], expected[0], "absolute"), Pair(actual[1], gradient)]


BOX_IOU_QUADRI = _register(
    "box_iou_quadri",
    _pairs,
    _pair_flops,
    reference=reference.box_iou_quadri,
    samples=_quadri_samples,
    compare=by_rule("absolute"),
    shrink=shrink_pairs,
)
POINTS_IN_POLYGONS = _register(
    "points_in_polygons",
    _pairs,
    _pair_flops,
    lambda *_: torch.float32,
    reference=reference.points_in_polygons,
    samples=_point_samples,
    compare=by_rule("exact"),
    shrink=shrink_pairs,
)
MIN_AREA_POLYGONS = _register(
    "min_area_polygons",
    lambda pointsets: [[pointsets.shape[0], 8]],
    lambda pointsets: len(pointsets) * _FLOPS_PER_HULL,
    reference=_rectangles,
    samples=_set_samples,
    compare=_compare_rectangles,
    shrink=_shrink_rows,
)
CONVEX_IOU = _register(
    "convex_iou",
    _pairs,
    _pair_flops,
    reference=reference.convex_iou,
    samples=_hull_samples,
    compare=by_rule("absolute"),
    shrink=shrink_pairs,
)
CONVEX_GIOU = _register(
    "convex_giou",
    lambda pointsets, _: [[pointsets.shape[0]], list(pointsets.shape)],
    lambda pointsets, _: len(pointsets) * 2 * _FLOPS_PER_HULL,
    reference=_giou,
    samples=_giou_samples,
    compare=_compare_giou,
    shrink=_shrink_rows,
)

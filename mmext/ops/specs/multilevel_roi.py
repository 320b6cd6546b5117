"""The shapes, gradient and specs of ``multilevel_roi_extract``.

Its references are those of the operators on one map, a level at a time.
"""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.multilevel_roi import split_sizes
from ..kernels.roi import MOST_LEVELS
from ..runtime.dispatch import operator, register_fake, register_gradient
from ..runtime.layouts import empty_map, is_channels_last
from ..runtime.observers import as_tuple
from ..runtime.registry import register_spec, spec_of
from ..runtime.tensors import compute_type
from ..spec import Args, Cost, OpSpec, Outputs, Pair, nbytes, pick
from . import roi
from . import roi_align as roi_align_spec
from .samples import Draw

FORWARD = operator("multilevel_roi_extract")
_BACKWARD = operator("multilevel_roi_extract_backward")
# Where a forward call has its method, and its coarser levels.
_METHOD, _COARSER = 5, 9


def padded(coarser: Sequence[Tensor]) -> Args:
    """A forward call's last arguments."""
    return *coarser, *[None] * (MOST_LEVELS - 1 - len(coarser))


def _places(args: Args) -> list[int]:
    """Those of a forward call's levels."""
    return [0, *(place for place in range(_COARSER, len(args)) if args[place] is not None)]


def _record_type(input: Tensor, method: str) -> torch.dtype:
    return torch.int32 if "pool" in method else compute_type(input)


def _record_copies(method: str) -> int:
    """How many numbers the record has for each element of the result."""
    return 2 if method == "align_max" else int("pool" in method)


def _fake(input: Tensor, rois: Tensor, _: Tensor, size: Sequence[int], *rest: Any) -> Outputs:
    copies = _record_copies(rest[1])
    record = roi.fake_pooled(input, rois, size, copies) if copies else input.new_empty(0)
    return roi.fake_pooled(input, rois, size), record.to(_record_type(input, rest[1]))


def _with_absent_levels(grads: Sequence[Tensor]) -> Outputs:
    return *grads, *(grads[0].new_empty(0) for _ in range(MOST_LEVELS - len(grads)))


def _fake_backward(grad: Tensor, *rest: Any) -> Outputs:
    return _with_absent_levels([empty_map(grad, size, rest[4]) for size in split_sizes(rest[3])])


def _backward_arguments(args: Args, record: Tensor) -> tuple[Args, Args]:
    """The tensors that follow the gradient in a backward call, and the rest."""
    sizes = [side for place in _places(args) for side in args[place].shape]
    tensors = args[1], args[2], record if _record_copies(args[_METHOD]) else None
    return tensors, (sizes, is_channels_last(args[0]), *args[4:_COARSER])


def _save(ctx: Any, args: Args, outputs: Outputs) -> None:
    ctx.mark_non_differentiable(outputs[1])
    ctx.set_materialize_grads(False)
    tensors, ctx.rest = _backward_arguments(args, outputs[1])
    ctx.save_for_backward(*tensors)
    ctx.places, ctx.count = _places(args), len(args)


def _gradient(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    wanted = grad is not None and any(ctx.needs_input_grad[place] for place in ctx.places)
    grads = _BACKWARD(grad, *ctx.saved_tensors, *ctx.rest) if wanted else ()
    by_place = dict(zip(ctx.places, grads, strict=False))
    return tuple(by_place.get(place) for place in range(ctx.count))


register_fake(FORWARD, _fake)
register_fake(_BACKWARD, _fake_backward)
register_gradient(FORWARD, _gradient, _save)


def _rows_by_level(levels: Tensor, count: int) -> list[Tensor]:
    nearest = levels.clamp(0, count - 1)
    return [(nearest == level).nonzero()[:, 0] for level in range(count)]


def _single_calls(args: Args) -> Iterator[tuple[Tensor, OpSpec, Args]]:
    """For each level, its rows, and the operator on one map that gives them with its arguments."""
    _, rois, levels, size, scales, method, ratio, aligned, clockwise = args[:_COARSER]
    name, *options = {
        "align": ("roi_align", ratio, "avg", aligned),
        "align_max": ("roi_align", ratio, "max", aligned),
        "align_rotated": ("roi_align_rotated", ratio, aligned, clockwise),
        "pool": ("roi_pool", "mmcv"),
        "pool_torchvision": ("roi_pool", "torchvision"),
    }[method]
    each = zip(_places(args), scales, _rows_by_level(levels, len(scales)), strict=True)
    for place, scale, rows in each:
        input = args[place].to(args[0].dtype)
        yield rows, spec_of(operator(name)), (input, rois[rows], size, scale, *options)


def _reference(*args: Any) -> Outputs:
    calls = list(_single_calls(args))
    parts = [as_tuple(spec.reference(*single)) for _, spec, single in calls]
    order = torch.cat([rows for rows, _, _ in calls]).argsort()
    output = torch.cat([part[0] for part in parts])[order]
    if not _record_copies(args[_METHOD]):
        return output, output.new_empty(0)
    return output, torch.cat([part[1] for part in parts])[order]


def _compare(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
    """Each level's maxima are checked by the rule of their operator on one map."""
    if not _record_copies(args[_METHOD]) or [t.shape for t in actual] != [
        t.shape for t in expected
    ]:
        return [Pair(*pair) for pair in zip(actual, expected, strict=True)]
    return [
        pair
        for rows, spec, single in _single_calls(args)
        for pair in spec.compare(
            single, *(tuple(t[rows] for t in side) for side in (actual, expected))
        )
    ]


def _reference_backward(
    grad: Tensor,
    rois: Tensor,
    levels: Tensor,
    record: Tensor | None,
    input_sizes: Sequence[int],
    channels_last: bool,
    scales: Sequence[float],
    method: str,
    *options: Any,
) -> Outputs:
    name = "roi_pool" if "pool" in method else "roi_align"
    reference = spec_of(operator(f"{name}_backward")).reference
    grads: list[Tensor] = []
    each = zip(split_sizes(input_sizes), scales, _rows_by_level(levels, len(scales)), strict=True)
    for size, scale, rows in each:
        tensors = grad[rows], rois[rows], None if record is None else record[rows]
        # RoIAlign's reference takes rotated RoIs too.
        settings = () if "pool" in method else (scale, *options)
        grads += as_tuple(reference(*tensors, size, channels_last, *settings))
    return _with_absent_levels(grads)


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device, seed=3)
    for number, method, *options in (
        (0, "align_rotated", 2, True, True),
        (1, "pool", 0, False, False),
        (1, "align", 0, True, False),
        (0, "align_max", 2, False, False),
        (2, "pool_torchvision", 0, False, False),
    ):
        calls = list(roi.sample_calls(dtype, device, rotated=method == "align_rotated"))
        input, rois, size, scale = calls[number]
        coarser = [draw.normal(*input.shape[:2], *cells) for cells in ((4, 3), (2, 2))]
        levels = torch.arange(len(rois), device=device) * 3 % 5 - 1  # Some are out of range.
        scales = [scale, scale / 2, scale / 4]
        yield input, rois, levels, size, scales, method, *options, *padded(coarser)


def _samples_backward(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    for args in _samples(dtype, device):
        output, record = _reference(*args)
        tensors, rest = _backward_arguments(args, record.to(_record_type(args[0], args[_METHOD])))
        yield Draw(dtype, device, seed=2).normal(*output.shape), *tensors, *rest


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """Some channels of some RoIs."""
    input, rois, levels = args[:3]
    if roi.is_small(rois, input):
        return args, outputs
    rows, chosen = pick(len(rois), roi.CHECKED_ROIS, rng), roi.pick_channels(input.shape[1], 1, rng)
    first, *coarser = (args[place][:, chosen] for place in _places(args))
    parts = (
        roi.some_channels(o[rows] if o.dim() == 4 else o, input.shape[1], chosen) for o in outputs
    )
    return (first, rois[rows], levels[rows], *args[3:_COARSER], *padded(coarser)), tuple(parts)


def _shrink_backward(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """Some channels of one image of one level."""
    rois, levels, _, input_sizes, channels_last, scales = args[1:7]
    if roi.is_small(rois, outputs[0]):
        return args, outputs
    level = rng.randrange(len(scales))
    rows = _rows_by_level(levels, len(scales))[level]
    tensors = (None if tensor is None else tensor[rows] for tensor in args[:4])
    single = (*tensors, split_sizes(input_sizes)[level], channels_last, [scales[level]], *args[7:])
    cut, grads = roi.shrink_backward(single, (outputs[level],), rng)
    return cut, _with_absent_levels(grads)


def _flops(method: str, ratio: int) -> int:
    return 1 if "pool" in method else roi_align_spec.sampling_flops(ratio)


def _cost(input: Tensor, rois: Tensor, _: Tensor, size: Sequence[int], *rest: Any) -> Cost:
    method, ratio = rest[1:3]
    record_bytes = _record_copies(method) * _record_type(input, method).itemsize
    return roi.cost(input, rois, size, _flops(method, ratio), record_bytes)


def _cost_backward(grad: Tensor, *rest: Any) -> Cost:
    written = sum(map(math.prod, split_sizes(rest[3]))) * grad.element_size()
    flops = _flops(rest[6], rest[7] if rest[2] is None else 1)
    return Cost(nbytes(grad, *rest[:3]) + written, grad.numel() * flops)


register_spec(FORWARD, _reference, _cost, _samples, compare=_compare, shrink=_shrink)
register_spec(
    _BACKWARD, _reference_backward, _cost_backward, _samples_backward, shrink=_shrink_backward
)

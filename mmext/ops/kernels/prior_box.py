"""SSD's default boxes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import bad_value, expect_positive, show
from ..runtime.dispatch import define, is_watched
from ..runtime.library import Entry
from ..runtime.tensors import new_tensor

_PRIOR_BOX = Entry("prior_box")
_MOST_PLANS = 256


class Plan(NamedTuple):
    """A checked call. ``numbers`` is as ``csrc/prior_box/op.cpp`` reads it."""

    height: int
    width: int
    priors: int
    numbers: Tensor
    clip: bool

    def run(self, like: Tensor) -> tuple[Tensor, Tensor]:
        height, width, priors, numbers, clip = self
        boxes = new_tensor(like, height, width, priors, 4)
        variances = new_tensor(like, height, width, priors, 4)
        if height and width:
            _PRIOR_BOX(like, height, width, priors, numbers, clip, boxes, variances)
        return boxes, variances


# Checking a call takes longer than computing a small map, and a model repeats a few calls.
_plans: dict[tuple[Any, ...], Plan] = {}
_THE_CPU = (None, torch.device("cpu"), "cpu")


def known_plan(sizes: Sequence[Any], settings: Sequence[Any], device: Any) -> Plan | None:
    """The plan of an earlier call for the CPU, unless something is watching the dispatcher."""
    if device not in _THE_CPU or is_watched():
        return None
    try:
        return _plans.get((*map(tuple, sizes), *settings))
    except TypeError:  # The dispatcher says what is wrong.
        return None


@define(
    "prior_box(SymInt[] featmap_size, SymInt[] image_size, float[] min_sizes, float[] max_sizes, "
    "float[] aspect_ratios, float[] variance, bool flip, bool clip, float? step_w, float? step_h, "
    "float offset, bool min_max_aspect_ratios_order, Device? device) -> (Tensor, Tensor)"
)
def prior_box(*args: Any) -> tuple[Tensor, Tensor]:
    *settings, device = args
    key = (*map(tuple, settings[:6]), *settings[6:])
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = _plan(*settings)
    return plan.run(torch.empty(0, dtype=torch.float32, device=device or "cpu"))


def _plan(
    featmap_size: Sequence[int],
    image_size: Sequence[int],
    min_sizes: Sequence[float],
    max_sizes: Sequence[float],
    aspect_ratios: Sequence[float],
    variance: Sequence[float],
    flip: bool,
    clip: bool,
    step_w: float | None,
    step_h: float | None,
    offset: float,
    square_second: bool,
) -> Plan:
    if len(featmap_size) != 2 or min(featmap_size) < 0:
        raise bad_value("featmap_size", "(height, width), neither negative", featmap_size)
    if len(image_size) != 2 or min(image_size) <= 0:
        raise bad_value("image_size", "(height, width), both positive", image_size)
    if not min_sizes:
        raise bad_value("min_sizes", "at least one size", min_sizes)
    if not aspect_ratios:
        raise bad_value("aspect_ratios", "at least one ratio", aspect_ratios)
    if len(variance) != 4:
        raise bad_value("variance", "four numbers", variance)
    if max_sizes and len(max_sizes) != len(min_sizes):
        raise bad_value("max_sizes", f"empty or as long as min_sizes ({len(min_sizes)})", max_sizes)
    if not math.isfinite(offset):
        raise bad_value("offset", "finite", offset)
    for argument, values in (
        ("min_sizes", min_sizes),
        ("max_sizes", max_sizes),
        ("aspect_ratios", aspect_ratios),
        ("variance", variance),
        ("step_w", () if step_w is None else [step_w]),
        ("step_h", () if step_h is None else [step_h]),
    ):
        for value in values:
            expect_positive(argument, value)
    for least, most in zip(min_sizes, max_sizes, strict=False):
        if most <= least:
            raise bad_value("each of max_sizes", f"above its min size ({show(least)})", most)

    (height, width), (image_h, image_w) = featmap_size, image_size
    sides = _sides(min_sizes, max_sizes, aspect_ratios, flip, square_second)
    if height * width * len(sides) >= 1e15:
        raise bad_value("featmap_size", "small enough for fewer than 1e15 boxes", featmap_size)
    numbers = [
        1 / max(width, 1) if step_w is None else step_w / image_w,
        1 / max(height, 1) if step_h is None else step_h / image_h,
        offset,
        *variance,
    ]
    for w, h in sides:
        x, y = w / 2 / image_w, h / 2 / image_h
        numbers += [-x, -y, x, y]
    return Plan(
        height, width, len(sides), torch.tensor(numbers, dtype=torch.float64, device="cpu"), clip
    )


def _sides(
    min_sizes: Sequence[float],
    max_sizes: Sequence[float],
    aspect_ratios: Sequence[float],
    flip: bool,
    square_second: bool,
) -> list[tuple[float, float]]:
    """The width and height of each of a cell's boxes."""
    ratios = [1.0]
    for ratio in aspect_ratios:
        if not any(abs(known - ratio) < 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    square_follows = 0 if square_second else len(ratios) - 1
    sides = []
    for index, size in enumerate(min_sizes):
        for place, ratio in enumerate(ratios):
            sides.append((size * math.sqrt(ratio), size / math.sqrt(ratio)))
            if place == square_follows and max_sizes:
                side = math.sqrt(size) * math.sqrt(max_sizes[index])
                sides.append((side, side))
    return sides

"""The spec of the assignment. A match jumps at ties and thresholds, so any that IoUs within their
own tolerance would give is right."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..box_iou_rotated import FLOPS_PER_PAIR, box_iou_rotated
from ..box_iou_rotated import reference as rotated_reference
from ..runtime.accuracy import ABSOLUTE_THRESHOLD
from ..runtime.dispatch import operator, register_fake
from ..runtime.registry import register_spec
from ..runtime.tensors import compute_type
from ..spec import Args, Cost, Outputs, Pair, nbytes, pick
from .samples import Draw

KERNEL = operator("max_iou_assign")

_SLACK = 2 * ABSOLUTE_THRESHOLD
_CHECKED_ANCHORS, _CHECKED_OBJECTS = 64, 96
# The match of an anchor that a shrunk call has only because it is some object's best.
_NOT_JUDGED = -(2**40)


class _Rule(NamedTuple):
    positive: float
    low: float
    high: float
    least_claim: float
    claims_all: bool


def _fake(anchors: Tensor, objects: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    match = anchors.new_empty(anchors.shape[:2], dtype=torch.int64)
    return match, torch.empty_like(match, dtype=compute_type(anchors, objects))


def _horizontal_ious(objects: Tensor, anchors: Tensor) -> Tensor:
    a, b = objects.double()[:, None], anchors.double()
    shared = (a[..., 2:].minimum(b[:, 2:]) - a[..., :2].maximum(b[:, :2])).clamp(min=0).prod(-1)
    both = (a[..., 2:] - a[..., :2]).prod(-1) + (b[:, 2:] - b[:, :2]).prod(-1)
    return (shared / (both - shared).clamp(min=1e-6)).nan_to_num(0)


def _matrices(
    anchors: Tensor, objects: Tensor, counts: Sequence[int], usable: Tensor | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each image, the ``[K, N]`` IoUs and the usable anchors. The others have IoUs of -1."""
    ious_of = rotated_reference if anchors.shape[2] == 5 else _horizontal_ious
    if usable is None:
        usable = anchors.new_ones(anchors.shape[:2], dtype=torch.bool)
    for priors, boxes, wanted in zip(anchors, objects.split(list(counts)), usable, strict=False):
        yield ious_of(boxes, priors).where(wanted, -1), wanted


def _reference(*args: Any) -> tuple[Tensor, Tensor]:
    rule, (match, best) = _Rule(*args[4:]), _fake(*args)
    match, best = match.zero_(), best.double().zero_()
    for image, (ious, usable) in enumerate(_matrices(*args[:4])):
        if ious.numel():
            best[image], nearest = ious.max(0)
            own = torch.where((best[image] >= rule.low) & (best[image] < rule.high), 0, -1)
            match[image] = torch.where(best[image] >= rule.positive, nearest + 1, own)
            for number, row in enumerate(ious, 1):
                if row.max() >= rule.least_claim:
                    match[image, row == row.max() if rule.claims_all else row.argmax()] = number
        match[image, ~usable], best[image, ~usable] = -1, -1
    return match, best


def _is_allowed(rule: _Rule, ious: Tensor, match: Tensor) -> Tensor:
    """Whether IoUs within the slack of these could give each of one image's matches."""
    best, top = ious.amax(0), ious.amax(1, keepdim=True)
    numbers = torch.arange(1, len(ious) + 1, device=ious.device)[:, None]
    may_claim = (ious >= 0) & (ious >= top - _SLACK) & (top >= rule.least_claim - _SLACK)
    # One of these anchors must go to the object, or to a later one.
    owed = may_claim & (top >= rule.least_claim + _SLACK)
    paid = (owed & ((match >= numbers) | (match == _NOT_JUDGED))).any(1, keepdim=True)
    may_win = (ious >= best - _SLACK) & (best >= rule.positive - _SLACK)

    positive = ((may_claim | may_win) & (match == numbers)).any(0)
    background = (best >= rule.low - _SLACK) & (best < rule.high + _SLACK)
    left_out = (best < rule.low + _SLACK * (rule.low > 0)) | (best >= rule.high - _SLACK)
    other = (match == 0) & background | (match == -1) & left_out
    return (positive | other & (best < rule.positive + _SLACK)) & ~(owed & ~paid).any(0)


def _compare(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
    (match, best), (right_match, right_best) = actual, expected
    if match.shape == right_match.shape:
        excused = match == _NOT_JUDGED
        right_best = right_best.where(~excused, best)
        for image, (ious, usable) in enumerate(_matrices(*args[:4])):
            if ious.numel():
                excused[image] |= _is_allowed(_Rule(*args[4:]), ious, match[image]) & usable
        right_match = match.where(excused, right_match)
    return [Pair(match, right_match, "exact"), Pair(best, right_best, "absolute")]


def _quick_ious(objects: Tensor, anchors: Tensor) -> Tensor:
    """Good enough to choose the boxes of a shrunk call."""
    return (box_iou_rotated if anchors.shape[1] == 5 else _horizontal_ious)(objects, anchors)


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """Some anchors of one image, the objects that they touch, and those objects' best others."""
    anchors, objects, counts, usable, *rule = args
    if anchors.shape[1] * max(len(objects), 1) <= _CHECKED_ANCHORS * _CHECKED_OBJECTS * 4:
        return args, outputs
    image = rng.randrange(len(counts))
    anchors, objects = anchors[image], objects.split(list(counts))[image]
    match, best = (output[image] for output in outputs)
    usable = torch.ones_like(match, dtype=torch.bool) if usable is None else usable[image]

    positives = (match > 0).nonzero().squeeze(1).tolist()
    candidates = [positives[i] for i in pick(len(positives), _CHECKED_ANCHORS // 2, rng)]
    candidates += pick(len(anchors), _CHECKED_ANCHORS // 2, rng)
    rng.shuffle(candidates)
    touching = _quick_ious(objects, anchors[candidates]).T.cpu() > 0
    judged: set[int] = set()
    chosen = set(range(min(1, len(objects))))
    for anchor, row, number in zip(candidates, touching, match[candidates].tolist(), strict=True):
        needed = chosen | set(row.nonzero().squeeze(1).tolist())
        if 0 < number <= len(objects):
            needed.add(number - 1)
        if len(needed) <= _CHECKED_OBJECTS or not judged:
            chosen = needed
            judged.add(anchor)

    rows, others = sorted(chosen), usable.clone()
    others[list(judged)] = False
    rivals = {
        int(_quick_ious(objects[row : row + 1], anchors)[0].where(others, -1).argmax())
        for row in rows
    }
    columns = sorted(judged | rivals)
    renumbered = {row + 1: place for place, row in enumerate(rows, 1)}
    cut = [
        renumbered.get(number, number) if anchor in judged else _NOT_JUDGED
        for anchor, number in zip(columns, match[columns].tolist(), strict=True)
    ]
    args = (anchors[None, columns], objects[rows], [len(rows)], usable[None, columns], *rule)
    return args, (match.new_tensor([cut]), best[None, columns])


def _cost(
    anchors: Tensor, objects: Tensor, counts: Sequence[int], usable: Tensor | None, *_: Any
) -> Cost:
    wide = torch.float64 in (anchors.dtype, objects.dtype)
    written = anchors.shape[:2].numel() * (16 if wide else 12)
    # Pairs that lie far apart need not be visited, so the least is one for each box.
    boxes = anchors.shape[:2].numel() + len(objects)
    return Cost(nbytes(anchors, objects, usable) + written, boxes * FLOPS_PER_PAIR)


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device)

    def call(boxes: Any, count: int, counts: list[int], masked: bool, *rule: Any) -> Args:
        anchors = torch.stack([boxes(count) for _ in counts])
        usable = draw.uniform(0, 1, len(counts), count) > 0.2 if masked else None
        return anchors, boxes(sum(counts)), counts, usable, *rule

    yield call(draw.rotated_boxes, 70, [5, 0, 9], True, 0.3, 0.0, 0.2, 0.01, True)
    yield call(draw.horizontal_boxes, 90, [70, 3], False, 0.4, 0.05, 0.3, 0.0, False)
    yield call(draw.rotated_boxes, 3, [20], False, 0.2, 0.0, 0.2, math.inf, True)
    yield call(draw.horizontal_boxes, 0, [2], False, 0.5, 0.0, 0.4, 0.0, True)


register_fake(KERNEL, _fake)
register_spec(KERNEL, _reference, _cost, _samples, compare=_compare, shrink=_shrink)

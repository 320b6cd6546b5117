"""The spec of the task-aligned assignment.

Fits and overlaps are computed in float64 and compared in float32. So the kernel and the reference
agree on ties, and their matches can be held to be equal.
"""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.task_aligned_assign import result_type
from ..runtime.dispatch import operator, register_fake
from ..runtime.registry import register_spec
from ..spec import Args, Cost, Outputs, by_rule, nbytes
from .gaussian_box_loss import FLOPS_PER_PAIR, hellinger
from .samples import Draw

KERNEL = operator("task_aligned_assign")

_LEAST_OVERLAP, _MOST_LOGIT, _MARGIN = 1e-3, 100.0, 1e-6
_CHECKED_PAIRS = 100_000

# An object's fit, as a logarithm, and its overlap, by anchor and with the best fit first.
_Picks = dict[int, tuple[float, float]]


def _fake(points: Tensor, logits: Tensor, boxes: Tensor, objects: Tensor, *_: Any) -> Outputs:
    match = points.new_empty(points.shape[:2], dtype=torch.int64)
    return match, torch.empty_like(match, dtype=result_type(points, logits, boxes, objects))


def _candidates(points: Tensor, usable: Tensor, box: Tensor, min_size: float) -> Tensor:
    offsets = torch.view_as_complex((points - box[:2]).contiguous())
    within = torch.view_as_real(offsets * (-1j * box[4]).exp()).abs()
    inside = (within < box[2:4].clamp(min=min_size) / 2 + _MARGIN).all(1) & usable
    if inside.any():
        return inside.nonzero().squeeze(1)
    distances = torch.view_as_real(offsets).square().sum(1).float()
    places = (distances.isfinite() & usable).nonzero().squeeze(1)
    return places[distances[places].argsort(stable=True)[:1]]


def _picks(
    anchors: Tensor,
    logits: Tensor,
    boxes: Tensor,
    box: Tensor,
    topk: int,
    alpha: float,
    beta: float,
) -> _Picks:
    boxes, logits = boxes[anchors].double(), logits[anchors].double()
    overlaps = (1 - hellinger(boxes, box.expand_as(boxes))).where(boxes.isfinite().all(1), 0)
    overlaps = overlaps.clamp(min=_LEAST_OVERLAP)
    logits = logits.nan_to_num(-_MOST_LOGIT).clamp(-_MOST_LOGIT, _MOST_LOGIT)
    fits = (alpha * torch.nn.functional.logsigmoid(logits) + beta * overlaps.log()).float()
    best = fits.argsort(descending=True, stable=True)[:topk]
    numbers = zip(fits[best].tolist(), overlaps[best].float().tolist(), strict=True)
    return dict(zip(anchors[best].tolist(), numbers, strict=True))


def _owners(picks: list[_Picks]) -> dict[int, int]:
    """The object of each positive anchor of an image."""
    owners: dict[int, int] = {}
    for number, own in enumerate(picks):
        for anchor, (_, overlap) in own.items():
            if anchor not in owners or overlap > picks[owners[anchor]][anchor][1]:
                owners[anchor] = number

    def kept(number: int) -> int:
        return sum(owners[anchor] == number for anchor in picks[number])

    for number, own in enumerate(picks):
        if not kept(number) and (spare := [a for a in own if kept(owners[a]) > 1]):
            owners[spare[0]] = number
    return owners


def _reference(
    points: Tensor,
    logits: Tensor,
    boxes: Tensor,
    objects: Tensor,
    labels: Tensor,
    counts: Sequence[int],
    usable: Tensor | None,
    topk: int,
    alpha: float,
    beta: float,
    min_size: float,
) -> Outputs:
    if usable is None:
        usable = points.new_ones(points.shape[:2], dtype=torch.bool)
    match, quality = torch.where(usable, 0, -1), torch.zeros_like(usable, dtype=torch.float64)
    rows = zip(objects.double(), labels.tolist(), strict=True)
    for image, count in enumerate(counts):
        centres, picks = points[image].double(), []
        for box, label in (next(rows) for _ in range(count)):
            own: _Picks = {}
            if box.isfinite().all() and (box[2:4] > 0).all() and 0 <= label < logits.shape[2]:
                anchors = _candidates(centres, usable[image], box, min_size)
                own = _picks(anchors, logits[image, :, label], boxes[image], box, topk, alpha, beta)
            picks.append(own)
        owners = _owners(picks)
        for number, own in enumerate(picks):
            if won := [anchor for anchor in own if owners[anchor] == number]:
                fits, overlaps = quality.new_tensor([own[anchor] for anchor in won]).T
                match[image, won] = number + 1
                quality[image, won] = (fits - fits.max()).exp() * overlaps.max()
    return match, quality


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """One image. Within it, any object may take an anchor from any other."""
    points, logits, boxes, objects, labels, counts, usable, *rule = args
    if points.shape[1] * len(objects) <= _CHECKED_PAIRS:
        return args, outputs
    image = rng.randrange(len(counts))
    one = slice(image, image + 1)
    own = (tensor.split(list(counts))[image] for tensor in (objects, labels))
    usable = None if usable is None else usable[one]
    args = (points[one], logits[one], boxes[one], *own, counts[one], usable, *rule)
    return args, tuple(output[one] for output in outputs)


def _cost(
    points: Tensor,
    logits: Tensor,
    boxes: Tensor,
    objects: Tensor,
    labels: Tensor,
    counts: Sequence[int],
    usable: Tensor | None,
    topk: int,
    *_: float,
) -> Cost:
    """Only the candidates' predictions are read, so the least is that of the picks."""
    size = result_type(points, logits, boxes, objects).itemsize
    anchors, picks = points.shape[:2].numel(), len(objects) * min(topk, points.shape[1])
    moved = nbytes(points, objects, labels, usable) + anchors * (8 + size) + picks * 6 * size
    return Cost(moved, picks * FLOPS_PER_PAIR)


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device)

    def call(count: int, counts: list[int], scale: float, masked: bool, *rule: Any) -> Args:
        boxes = torch.stack([draw.rotated_boxes(count) for _ in counts])
        points = boxes[..., :2] + draw.normal(len(counts), count, 2)
        objects, labels = draw.rotated_boxes(sum(counts)), draw.integers(3, sum(counts))
        objects[:, 2:4] *= scale
        usable = draw.uniform(0, 1, len(counts), count) > 0.2 if masked else None
        logits = draw.normal(len(counts), count, 3)
        return points, logits, boxes, objects, labels, counts, usable, *rule

    yield call(70, [3, 0, 5], 1, True, 4, 1.0, 6.0, 16.0)
    # Most of these objects hold no point, and those of the next have too few anchors to go round.
    yield call(40, [6], 0.1, False, 2, 0.5, 4.0, 0.0)
    yield call(9, [12], 2, False, 3, 1.0, 2.0, 8.0)
    yield call(100, [2], 4, False, 40, 2.0, 1.0, 8.0)
    yield call(0, [2], 1, False, 13, 1.0, 6.0, 16.0)


register_fake(KERNEL, _fake)
register_spec(
    KERNEL, _reference, _cost, _samples, compare=by_rule("exact", "relative"), shrink=_shrink
)

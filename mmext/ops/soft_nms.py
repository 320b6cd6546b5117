"""Soft-NMS (Bodla et al., 2017), which lowers the scores of overlapping boxes."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .runtime.dispatch import operator, register_fake
from .runtime.registry import register_spec
from .spec import Args, Cost, Outputs, by_rule, nbytes
from .specs.samples import Draw

_KERNEL = operator("soft_nms")
_CHECKED_BOXES = 100
_FLOPS_PER_PAIR = 16


def soft_nms(
    boxes: Any,
    scores: Any,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = "linear",
    offset: int = 0,
    *,
    idxs: Tensor | None = None,
) -> tuple[Any, Any]:
    """Keep the best box that is left, lower the scores of those that overlap it, and repeat.

    Ties go by index, and a NaN score ranks last. A box with no area, a negative side or a field
    that is not finite overlaps nothing. As in MMCV, the work is done on the CPU, and the new scores
    have no gradient.

    Args:
        boxes: ``[N, 4]``, as ``(x1, y1, x2, y2)``. A NumPy array gives NumPy results.
        scores: ``[N]``.
        iou_threshold: ``'naive'`` and ``'linear'`` lower a score from this IoU upwards.
        sigma: The width of ``'gaussian'``.
        min_score: A box is dropped once its score is below this. The very best box always stays.
        method: A score is multiplied by 0 for ``'naive'``, by ``1 - iou`` for ``'linear'``, and by
            ``exp(-iou ** 2 / sigma)`` for ``'gaussian'``.
        offset: 0 or 1. A box is ``x2 - x1 + offset`` wide.
        idxs: ``[N]`` integers. With them, only boxes with the same one compete.

    Returns:
        The kept boxes with their new scores, ``[K, 5]``, and their int64 indices, best first.

    Example:
        >>> import torch
        >>> from mmext.ops import soft_nms
        >>> boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 8], [20, 20, 30, 30]])
        >>> scores = torch.tensor([0.9, 0.8, 0.7])
        >>> dets, keep = soft_nms(boxes, scores)
        >>> dets[:, 4], keep
        (tensor([0.9000, 0.7000, 0.1600]), tensor([0, 2, 1]))
    """
    from_numpy = hasattr(boxes, "__array_interface__")
    boxes, scores = (
        torch.from_numpy(x.copy()) if hasattr(x, "__array_interface__") else x
        for x in (boxes, scores)
    )
    keep, lowered = _KERNEL(boxes, scores, iou_threshold, sigma, min_score, method, offset, idxs)
    # Not under autocast, whose rule for cat refuses the other half-precision type.
    with torch.autocast(boxes.device.type, enabled=False):
        dets = torch.cat([boxes[keep], lowered[:, None].to(scores.dtype)], 1)
    return (dets.numpy(), keep.numpy()) if from_numpy else (dets, keep)


def _fake(boxes: Tensor, scores: Tensor, *_: Any) -> Outputs:
    count = torch.library.get_ctx().new_dynamic_size()
    score_type = torch.promote_types(scores.dtype, torch.float32)
    return boxes.new_empty([count], dtype=torch.int64), boxes.new_empty([count], dtype=score_type)


register_fake(_KERNEL, _fake)


def _reference(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    sigma: float,
    min_score: float,
    method: str,
    offset: int,
    idxs: Tensor | None,
) -> Outputs:
    """The kernel works in float64 too, so no tie needs a tolerance."""
    low, high = boxes[:, :2].double(), boxes[:, 2:].double() + offset
    sides, scores = high - low, scores.to(torch.float64, copy=True)
    areas, valid = sides.prod(1), ((sides > 0) & sides.isfinite()).all(1)
    left, kept = torch.ones_like(valid), torch.zeros_like(valid)
    while len(rows := left.nonzero()[:, 0]):
        numbers = rows[~scores[rows].isnan()]
        best = numbers[scores[numbers].argmax()] if len(numbers) else rows[0]
        left[best], kept[best] = False, True
        left &= ~(scores < min_score)
        shared = (high.minimum(high[best]) - low.maximum(low[best])).clamp(min=0).prod(1)
        iou = shared / (areas + areas[best] - shared)
        lowered = left & valid & valid[best] & (shared > 0)
        if idxs is not None:
            lowered &= idxs == idxs[best]
        if method == "gaussian":
            decay = (-iou.square() / sigma).exp()
        else:
            decay = ((1 - iou) * (method == "linear")).where(iou >= threshold, 1)
        scores = (scores * decay).where(lowered, scores)
        left &= ~(scores < min_score)
    rows = kept.nonzero()[:, 0]
    rows = rows[(-scores[rows]).argsort(stable=True)]  # torch sorts NaN last.
    return rows, scores[rows]


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device)
    for count, settings, labels in (
        (20, (0.1, 0.5, 0.2, "linear", 0), 2),
        (45, (0.3, 0.2, 0.1, "gaussian", 1), 0),
        (20, (0.2, 0.5, 1e-3, "naive", 0), 0),
        (0, (0.3, 0.5, 1e-3, "linear", 0), 0),
    ):
        idxs = draw.integers(labels, count) if labels else None
        yield draw.horizontal_boxes(count), draw.uniform(0, 1, count), *settings, idxs


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """A higher ``min_score`` only ends the same rounds sooner, so the best results must hold."""
    keep, scores = outputs
    later = scores[_CHECKED_BOXES - 1 :].double()
    gaps = ((later[:-1] > later[1:]) & (later[1:] >= 0)).nonzero()
    if len(gaps) == 0:
        return args, outputs
    gap = int(gaps[0])
    min_score, count = float(later[gap : gap + 2].mean()), _CHECKED_BOXES + gap
    return (*args[:4], min_score, *args[5:]), (keep[:count], scores[:count])


def _cost(boxes: Tensor, scores: Tensor, *rest: Any) -> Cost:
    """At the least, each box is read, and compared with one other."""
    count = len(boxes)
    return Cost(nbytes(boxes, scores, scores, rest[-1]) + 8 * count, count * _FLOPS_PER_PAIR)


register_spec(
    _KERNEL, _reference, _cost, _samples, compare=by_rule("exact", "relative"), shrink=_shrink
)

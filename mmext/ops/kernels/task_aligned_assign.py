"""Assignment of anchors to objects by how well they already predict them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.checks import (
    bad_value,
    expect_floating,
    expect_integers,
    expect_not_negative,
    expect_shape,
)
from ..runtime.dispatch import define
from ..runtime.library import Entry
from ..runtime.tensors import compute_type, dense
from .assign import checked_usable, first_objects

_ASSIGN = Entry("task_aligned_assign")
# A GPU keeps an object's picks in shared memory, and sorts them by insertion.
MOST_PICKS = 256
# Far beyond any use, and it keeps the logarithm of a fit within float32.
MOST_EXPONENT = 100


def result_type(points: Tensor, logits: Tensor, boxes: Tensor, objects: Tensor) -> torch.dtype:
    return torch.promote_types(compute_type(points, logits), compute_type(boxes, objects))


@define(
    "task_aligned_assign(Tensor points, Tensor logits, Tensor boxes, Tensor objects, "
    "Tensor labels, SymInt[] counts, Tensor? usable, int topk, float alpha, float beta, "
    "float min_size) -> (Tensor, Tensor)"
)
def assign(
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
) -> tuple[Tensor, Tensor]:
    if points.dim() != 3 or points.shape[2] != 2:
        raise bad_value("points", "of shape [B, N, 2]", points.shape)
    images, count, _ = points.shape
    if logits.dim() != 3 or logits.shape[:2] != (images, count):
        raise bad_value("logits", f"of shape [{images}, {count}, C]", logits.shape)
    expect_shape("boxes", boxes, (images, count, 5), ", a rotated box for each point")
    starts = first_objects(counts, images)
    expect_shape("objects", objects, (starts[-1], 5))
    expect_shape("labels", labels, (starts[-1],), ", one for each object")
    expect_integers("labels", labels)
    floating = {"points": points, "logits": logits, "boxes": boxes, "objects": objects}
    for name, tensor in floating.items():
        expect_floating(name, tensor)
    usable = checked_usable(usable, images, count)
    if not 1 <= topk <= MOST_PICKS:
        raise bad_value("topk", f"from 1 to {MOST_PICKS}", topk)
    for name, exponent in (("alpha", alpha), ("beta", beta)):
        if not 0 <= exponent <= MOST_EXPONENT:
            raise bad_value(name, f"from 0 to {MOST_EXPONENT}", exponent)
    expect_not_negative("min_size", min_size)

    dtype = result_type(*floating.values())
    points, logits, boxes, objects = (dense(tensor, dtype) for tensor in floating.values())
    labels, quality = dense(labels, torch.int64), points.new_zeros(images, count)
    match = labels.new_zeros(images, count) if usable is None else usable.long() - 1
    if count and starts[-1]:
        picks, kept = labels.new_empty(starts[-1], topk, 2), torch.empty_like(labels)
        firsts = torch.tensor(starts, dtype=torch.int64, device="cpu")
        inputs = (points, logits, boxes, usable, objects, labels, firsts)
        ledger = (picks, kept, torch.zeros_like(match))
        rule = (topk, alpha, beta, min_size)
        _ASSIGN(points, *logits.shape, *inputs, *rule, *ledger, match, quality)
    return match, quality

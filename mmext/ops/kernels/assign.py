"""Assignment of anchors to objects by the greatest IoU."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.checks import bad_type, bad_value, expect_floating, expect_shape
from ..runtime.dispatch import define
from ..runtime.library import Entry, on_gpu
from ..runtime.tensors import compute_type, dense, new_tensor

_ASSIGN = Entry("max_iou_assign")
_THRESHOLDS = ("pos_iou_thr", "neg_iou_low", "neg_iou_high", "min_pos_iou")


def first_objects(counts: Sequence[int], images: int) -> list[int]:
    """Where each image's objects start among the batch's, and where the last's end."""
    if len(counts) != images or min(counts, default=0) < 0:
        raise bad_value("counts", f"the number of objects in each of {images} images", counts)
    return [0, *itertools.accumulate(counts)]


def checked_usable(usable: Tensor | None, images: int, count: int) -> Tensor | None:
    if usable is None:
        return None
    expect_shape("usable", usable, (images, count))
    if usable.dtype != torch.bool:
        raise bad_type("usable", "bool", usable)
    return usable.contiguous()


@define(
    "max_iou_assign(Tensor anchors, Tensor objects, SymInt[] counts, Tensor? usable, "
    "float pos_iou_thr, float neg_iou_low, float neg_iou_high, float min_pos_iou, "
    "bool gt_max_assign_all) -> (Tensor, Tensor)"
)
def assign(
    anchors: Tensor, objects: Tensor, counts: Sequence[int], usable: Tensor | None, *rule: float
) -> tuple[Tensor, Tensor]:
    shape = anchors.shape
    if len(shape) != 3 or shape[2] not in (4, 5):
        raise bad_value("anchors", "of shape [B, N, 4] or, if rotated, [B, N, 5]", shape)
    expect_floating("anchors", anchors)
    images, count, columns = shape
    starts = first_objects(counts, images)
    expect_shape("objects", objects, (starts[-1], columns), ", with the columns of anchors")
    expect_floating("objects", objects)
    usable = checked_usable(usable, images, count)
    for name, value in zip(_THRESHOLDS, rule, strict=False):
        if math.isnan(value):
            raise bad_value(name, "a number", value)

    dtype = compute_type(anchors, objects)
    anchors, objects = dense(anchors, dtype), dense(objects, dtype)
    match = new_tensor(anchors, images, count, dtype=torch.int64)
    best = new_tensor(anchors, images, count)
    if images and count:
        records = match.new_zeros(starts[-1], 2) if on_gpu(anchors) else None
        firsts = torch.tensor(starts, dtype=torch.int64, device="cpu")
        _ASSIGN(anchors, *shape, anchors, usable, objects, firsts, *rule, match, best, records)
    return match, best

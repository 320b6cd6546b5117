"""Assignment of anchors to objects by the greatest IoU, as in MMDetection's ``MaxIoUAssigner``."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .specs.max_iou_assign import KERNEL


def max_iou_assign(
    anchors: Tensor,
    objects: Sequence[Tensor] | Tensor,
    pos_iou_thr: float,
    neg_iou_thr: float | tuple[float, float],
    min_pos_iou: float = 0.0,
    gt_max_assign_all: bool = True,
    match_low_quality: bool = True,
    usable: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Match a batch's anchors to its objects, with no IoU matrix and no wait for a GPU.

    The results are ``MaxIoUAssigner``'s, ties included, on the IoUs of :func:`box_iou_rotated` or
    of MMDetection's ``bbox_overlaps``. A box with a field that is not finite overlaps nothing.

    Args:
        anchors: ``[B, N, 5]`` as ``(cx, cy, w, h, angle)``, or ``[B, N, 4]`` as
            ``(x1, y1, x2, y2)``.
        objects: For each image, ``[K, 5]`` or ``[K, 4]``. Without any, all of its usable anchors
            are background.
        pos_iou_thr: An anchor whose best IoU is this or more matches that object. Of equally near
            objects the first wins.
        neg_iou_thr: Any other is background if its best IoU is below this, or in this range
            ``[low, high)``.
        min_pos_iou: An object whose best IoU is this or more claims its best anchors, whatever
            they matched before. Of the objects that claim one anchor the last wins.
        gt_max_assign_all: Whether it claims all that tie, or only the first.
        match_low_quality: Whether objects claim anchors at all.
        usable: Bool ``[B, N]``. The other anchors are left out, and no object's best.

    Returns:
        Int64 ``[B, N]`` matches: the number of an object in its image, counted from 1, or 0 for
        background, or -1 for left out. Then each anchor's best IoU, which is -1 if it is not
        usable: float64 if any input is, and otherwise float32.
    """
    low, high = neg_iou_thr if isinstance(neg_iou_thr, (tuple, list)) else (0.0, neg_iou_thr)
    for boxes in objects:
        if boxes.dim() != 2 or boxes.shape[1:] != anchors.shape[-1:]:
            raise ValueError(
                "max_iou_assign: each of objects must be of shape [K, the columns of anchors], "
                f"got {list(boxes.shape)} beside {list(anchors.shape)}"
            )
    joined = torch.cat(list(objects)) if len(objects) else anchors.new_empty(0, anchors.shape[-1])
    counts = [boxes.shape[0] for boxes in objects]
    least = min_pos_iou if match_low_quality else math.inf
    return KERNEL(anchors, joined, counts, usable, pos_iou_thr, low, high, least, gt_max_assign_all)

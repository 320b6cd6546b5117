"""Task-aligned assignment (TOOD) of anchors to rotated objects."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .specs.task_aligned_assign import KERNEL


def task_aligned_assign(
    points: Tensor,
    logits: Tensor,
    boxes: Tensor,
    objects: Sequence[Tensor] | Tensor,
    labels: Sequence[Tensor] | Tensor,
    topk: int = 13,
    alpha: float = 1.0,
    beta: float = 6.0,
    min_size: float = 16.0,
    usable: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Give each object of a batch the anchors that predict it best, and their soft targets.

    An object's candidates are the anchors whose points lie in it, or else the nearest one. It picks
    the ``topk`` of the highest fit, ``score ** alpha * overlap ** beta``, where the overlap is
    ProbIoU and at least 0.001. Of the objects that pick one anchor, that of the greatest overlap
    gets it. An object that is left with none takes its best pick whose owner has another. Ties go
    to the first. It makes no matrix of objects by anchors, and no wait for a GPU.

    Args:
        points: The anchors' centres, ``[B, N, 2]``, or ``[N, 2]`` for every image.
        logits: ``[B, N, C]``. A score is the sigmoid of that for the object's class.
        boxes: ``[B, N, 5]`` predictions, as ``(cx, cy, w, h, angle)``. One that is not finite has
            the least overlap.
        objects: For each image, ``[K, 5]``. One that has no area or is not finite gets no anchor.
        labels: For each image, ``[K]`` integers below C. Any other is an error on a CPU, and gets
            no anchor on a GPU.
        topk: The most anchors of one object, up to 256.
        alpha: The score's exponent.
        beta: The overlap's exponent.
        min_size: In finding its candidates, an object's sides count as at least this long.
        usable: Bool ``[B, N]``. The other anchors are left out.

    Returns:
        Int64 ``[B, N]`` matches: the number of an object in its image, counted from 1, or 0 for
        background, or -1 for left out. Then the ``[B, N]`` soft targets, without a gradient: each
        positive's fit, scaled so that an object's greatest is its positives' greatest overlap, and
        0 for the other anchors. They are float64 if any input is, and otherwise float32.
    """
    shapes = [list(one.shape) for one in objects]
    if shapes != [[*one.shape, 5] for one in labels]:
        raise ValueError(
            "task_aligned_assign: each image must have objects of shape [K, 5] and labels of shape "
            f"[K], got {shapes} and {[list(one.shape) for one in labels]}"
        )
    if points.dim() == 2:
        points = points.expand(len(shapes), -1, -1)
    all_objects = torch.cat(list(objects)) if shapes else boxes.new_empty(0, 5)
    all_labels = torch.cat(list(labels)) if shapes else boxes.new_empty(0, dtype=torch.int64)
    counts, rule = [shape[0] for shape in shapes], (topk, alpha, beta, min_size)
    return KERNEL(points, logits, boxes, all_objects, all_labels, counts, usable, *rule)

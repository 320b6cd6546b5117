"""Reading the boxes of mmext, MMDetection and MMRotate alike."""

from typing import Any

import torch
from torch import Tensor

# Horizontal, rotated and quadrilateral boxes.
BOX_COLUMNS = (4, 5, 8)


def box_tensor(boxes: Any) -> Tensor | None:
    """The detached ``[N, columns]`` tensor of a box type or a tensor; else ``None``."""
    tensor = getattr(boxes, "tensor", boxes)
    return tensor.detach() if isinstance(tensor, Tensor) and tensor.dim() == 2 else None


def rotated(boxes: Tensor, *, upright: bool = False) -> Tensor:
    """Give boxes of any of ``BOX_COLUMNS`` as new float32 ``[N, 5]`` ones on the CPU.

    A quadrilateral becomes the least rectangle round it. With ``upright``, each box becomes the
    horizontal one round it.
    """
    # This imports MMDetection, which the operator hooks do without.
    from mmext.structures import boxes_to_corners, corners_to_boxes

    boxes = boxes.to("cpu", torch.float32, copy=True)
    if boxes.size(1) == 5 and not upright:
        return boxes
    points = boxes_to_corners(boxes) if boxes.size(1) == 5 else boxes.unflatten(1, (-1, 2))
    if boxes.size(1) == 8 and not upright:
        return corners_to_boxes(points)
    low, high = points.amin(dim=1), points.amax(dim=1)
    return torch.cat([(low + high) / 2, high - low, torch.zeros(len(boxes), 1)], dim=1)

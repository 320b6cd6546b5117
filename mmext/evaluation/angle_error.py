"""The angle between a detection and its object, in any angle convention."""

import numpy as np
import torch

from mmext import ops
from mmext.structures import regularize_boxes

# Below this ratio of its sides, a few pixels decide which side of a box is the long one.
NEAR_SQUARE = 1.2


def angle_errors(boxes: np.ndarray, objects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the degrees between the boxes of each ``[N, 5]`` pair, and whether one is near square.

    The angle is that between the long sides, from 0 to 90, so half turns and swapped sides make no
    difference. If either box is near square it is that between the nearest sides, from 0 to 45.
    """
    first, second = _long_side_first(boxes).numpy(), _long_side_first(objects).numpy()
    square = (first[:, 2] < NEAR_SQUARE * first[:, 3]) | (second[:, 2] < NEAR_SQUARE * second[:, 3])
    period = np.where(square, 90, 180)
    turn = np.degrees(first[:, 4] - second[:, 4]) % period
    return np.minimum(turn, period - turn), square


def iou_at_equal_angle(boxes: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Return the IoU that each box would have with its object, were their long sides parallel."""
    first, second = _long_side_first(boxes), _long_side_first(objects)
    first[:, 4] = second[:, 4]
    return ops.box_iou_rotated(first.float(), second.float(), aligned=True).numpy()


def _long_side_first(boxes: np.ndarray) -> torch.Tensor:
    return regularize_boxes(torch.tensor(boxes, dtype=torch.float64), "le90")

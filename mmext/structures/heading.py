"""Boxes that have a front, and so an angle over the full circle.

The front is the side from the first corner to the second, whichever way the corners wind. That is
DOTA's order, which starts at the front left and runs clockwise. In a box ``(cx, cy, w, h, angle)``
it is the top side before the box is turned, so ``angle`` is the heading, clockwise from straight
up, ``w`` is the object's width and ``h`` its length. ``boxes_to_corners`` then gives DOTA's order.
"""

import math

import numpy as np
import torch
from mmdet.structures.bbox import HorizontalBoxes, register_box, register_box_converter
from torch import Tensor

from .angles import regularize_boxes
from .corners import corners_to_boxes
from .rotated_boxes import RotatedBoxes


def heading_of(corners: Tensor, front_side: int = 1) -> Tensor:
    """Give the radians, clockwise from up, in which one side of ``[..., 4, 2]`` corners faces.

    Side 1 runs from the first corner to the second, and side 4 from the last to the first.
    """
    a, b, c, d = corners.roll(1 - front_side, dims=-2).unbind(-2)
    x, y = (a + b - c - d).unbind(-1)
    return torch.atan2(x, -y)


def face_towards(boxes: Tensor, headings: Tensor) -> Tensor:
    """Rewrite ``[..., 5]`` boxes so that the front is the side that faces nearest ``headings``."""
    x, y, w, h, angle = boxes.unbind(-1)
    quarters = ((headings - angle) / (math.pi / 2)).round()
    swap = quarters % 2 == 1
    angle = (angle + quarters * (math.pi / 2)) % math.tau
    return torch.stack([x, y, torch.where(swap, h, w), torch.where(swap, w, h), angle], dim=-1)


def corners_to_headed(corners: Tensor, front_side: int = 1) -> Tensor:
    """Fit boxes as ``corners_to_boxes`` does, and keep the corners' front."""
    return face_towards(corners_to_boxes(corners), heading_of(corners, front_side))


def regularize_headless(boxes: Tensor, convention: str, headed: Tensor) -> Tensor:
    """Write boxes in a convention, except those in the mask ``headed``, which keep their front."""
    kept = torch.cat([boxes[..., :4], boxes[..., 4:] % math.tau], dim=-1)
    return torch.where(headed[..., None], kept, regularize_boxes(boxes, convention))


@register_box("mmext_headed")
class HeadedBoxes(RotatedBoxes):
    """:class:`RotatedBoxes` whose angle is a heading over the full circle, in every transform.

    The front is the top side before the box is turned. So the angle is 0 for an object that points
    up and pi/2 for one that points right, and ``h`` is the object's length.

    Args:
        data: ``[..., 5]`` as ``(cx, cy, w, h, angle)``, or empty.
        dtype: The type to convert to.
        device: The device to move to.
        clone: Whether to copy ``data``.

    Example:
        >>> boxes = HeadedBoxes([[50, 30, 10, 40, 0]])
        >>> boxes.flip_((100, 100), "vertical")
        >>> boxes.tensor
        tensor([[50.0000, 70.0000, 10.0000, 40.0000,  3.1416]])
    """

    def flip_(self, img_shape: tuple[int, int], direction: str = "horizontal") -> None:
        """Flip the boxes and their headings with their image, in place.

        Args:
            img_shape: The image's ``(height, width)``.
            direction: ``'horizontal'``, ``'vertical'``, or ``'diagonal'`` for both.
        """
        super().flip_(img_shape, direction)
        if direction != "horizontal":
            self.tensor[..., 4] += math.pi

    def project_(self, homography_matrix: Tensor | np.ndarray) -> None:
        """Map the corners through a homography and fit rectangles with the same front, in place.

        Args:
            homography_matrix: ``[3, 3]``.
        """
        boxes = corners_to_headed(self._projected_corners(homography_matrix))
        self.tensor = boxes.to(self.dtype).to(self.device)


@register_box_converter(HeadedBoxes, RotatedBoxes)
def _to_rotated(boxes: Tensor) -> Tensor:
    return boxes


@register_box_converter(HeadedBoxes, HorizontalBoxes)
def _to_horizontal(boxes: Tensor) -> Tensor:
    return RotatedBoxes(boxes, clone=False).convert_to(HorizontalBoxes).tensor

"""Four numbers that tell which side of a box is the front, and do not jump as the box turns.

They are two vectors, one along the heading and one along twice the heading. A side's score is how
well its own direction agrees with both. The second vector knows the object's axis even where front
and back look alike, so that doubt between those two never picks a flank.
"""

import math

import torch
from torch import Tensor

from mmext.structures.heading import face_towards

HEADING_SIZE = 4


def side_logits(codes: Tensor, angle: Tensor) -> Tensor:
    """Score the ``[..., 4]`` sides of boxes at ``angle`` as the front, clockwise from the top."""
    x, y, axis_x, axis_y = codes.unbind(-1)
    cos, sin = angle.cos(), angle.sin()
    ahead, right = x * cos + y * sin, y * cos - x * sin
    along = axis_x * (2 * angle).cos() + axis_y * (2 * angle).sin()
    return torch.stack([along + ahead, right - along, along - ahead, -right - along], dim=-1)


def face_front(boxes: Tensor, codes: Tensor) -> Tensor:
    """Rewrite ``[..., 5]`` boxes so that the side with the best score is their front."""
    angle = boxes[..., 4]
    return face_towards(boxes, angle + side_logits(codes, angle).argmax(dim=-1) * (math.pi / 2))

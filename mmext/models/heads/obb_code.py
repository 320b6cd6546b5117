"""Seven numbers for a rotated box, none of which jumps as the box turns or becomes a square.

They are the centre's offset and the log of the size, both relative to a square anchor, and two
vectors. The *axis* points along twice the angle, and is as long as the log of the elongation: it
is the box's Gaussian, as in GauCho (Marques et al. 2025). A square has no axis, so its angle is in
the *cross*, which points along four times the angle, as in the phase-shifting coder (Yu and Da
2023). The cross fades out as a box grows to twice its width.
"""

import math

import torch
from torch import Tensor

CODE_SIZE = 7
# The columns of the axis and the cross.
TURN = slice(3, 7)
# These bound a wild prediction, at 150 times the anchor and an elongation of 400.
_MOST_LOG_SIZE, _MOST_LOG_ELONGATION = 5.0, 6.0


def encode_turn(boxes: Tensor) -> Tensor:
    """Give the ``[..., 4]`` axes and crosses of ``[..., 5]`` boxes with area, in any convention."""
    _, _, w, h, angle = boxes.unbind(-1)
    axis = (w / h).log().clamp(-_MOST_LOG_ELONGATION, _MOST_LOG_ELONGATION)
    cross = (1 - axis.abs() / math.log(2)).clamp(min=0)
    twice, four_times = 2 * angle, 4 * angle
    parts = (
        axis * twice.cos(),
        axis * twice.sin(),
        cross * four_times.cos(),
        cross * four_times.sin(),
    )
    return torch.stack(parts, dim=-1)


def angle_vector(codes: Tensor) -> tuple[Tensor, Tensor]:
    """Give the x and y of a vector along four times the angle, to which axis and cross both add."""
    axis_x, axis_y, cross_x, cross_y = codes[..., TURN].unbind(-1)
    return cross_x + 2 * (axis_x * axis_x - axis_y * axis_y), cross_y + 4 * axis_x * axis_y


def decode(anchors: Tensor, codes: Tensor, angle: Tensor | None = None) -> Tensor:
    """Turn ``[..., 7]`` codes into ``[..., 5]`` boxes, of which either side may be the longer.

    Args:
        anchors: ``[..., 5]`` squares.
        codes: What the head predicts for them.
        angle: ``[...]``, to be used in place of the codes' own angles.
    """
    if angle is None:
        x, y = angle_vector(codes)
        angle = torch.atan2(y, x) / 4
    dx, dy, log_size, axis_x, axis_y = codes[..., :5].unbind(-1)
    x, y, side = anchors[..., :3].unbind(-1)
    size = side * log_size.clamp(-_MOST_LOG_SIZE, _MOST_LOG_SIZE).exp()
    along = axis_x * (2 * angle).cos() + axis_y * (2 * angle).sin()
    stretch = (along.clamp(-_MOST_LOG_ELONGATION, _MOST_LOG_ELONGATION) / 2).exp()
    centre = x + dx * (side / 2), y + dy * (side / 2)
    return torch.stack([*centre, size * stretch, size / stretch, angle], dim=-1)

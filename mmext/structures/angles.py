"""Angle conventions, which pick one of the many ways to write the same rectangle.

A box is ``(cx, cy, w, h, angle)``: the upright ``w`` by ``h`` rectangle about ``(cx, cy)``,
rotated by ``angle`` radians clockwise on screen, where y points down. A half turn leaves it
unchanged, and so does a quarter turn with ``w`` and ``h`` swapped.

========= ==================== ==========
Name      Angle                Sides
========= ==================== ==========
``oc``    ``[-pi/2, 0)``       any
``le90``  ``[-pi/2, pi/2)``    ``w >= h``
``le135`` ``[-pi/4, 3*pi/4)``  ``w >= h``
========= ==================== ==========

These are the meanings in MMRotate 1.x. Rounding can put an angle on the open end of its range.
"""

import math

import torch
from torch import Tensor

_LOWEST_ANGLE = {"oc": -math.pi / 2, "le90": -math.pi / 2, "le135": -math.pi / 4}
CONVENTIONS = tuple(_LOWEST_ANGLE)


def check_convention(convention: str) -> str:
    """Check the name of an angle convention.

    Args:
        convention: ``'oc'``, ``'le90'`` or ``'le135'``.

    Returns:
        The same name.

    Raises:
        ValueError: It is none of these.
    """
    if convention not in CONVENTIONS:
        raise ValueError(f"The angle convention must be one of {CONVENTIONS}, got {convention!r}.")
    return convention


def angle_range(convention: str) -> tuple[float, float]:
    """Give the two ends of a convention's range, in radians."""
    lowest = _LOWEST_ANGLE[check_convention(convention)]
    return lowest, lowest + (math.pi / 2 if convention == "oc" else math.pi)


def normalize_angle(angle: Tensor, convention: str) -> Tensor:
    """Bring angles into a convention's range by adding multiples of pi.

    Under ``'oc'`` the angles come back unchanged, as in MMRotate: its range is only pi/2 wide, so
    reaching it may swap the sides, which takes :func:`regularize_boxes`.

    Args:
        angle: Radians, of any shape.
        convention: ``'oc'``, ``'le90'`` or ``'le135'``.

    Returns:
        Angles of the same shape.

    Example:
        >>> normalize_angle(torch.tensor([2.0]), "le90")
        tensor([-1.1416])
    """
    if check_convention(convention) == "oc":
        return angle
    lowest = _LOWEST_ANGLE[convention]
    return (angle - lowest) % math.pi + lowest


def regularize_boxes(boxes: Tensor, convention: str) -> Tensor:
    """Rewrite boxes in a convention, without changing the regions that they cover.

    Under ``'le90'`` and ``'le135'`` a square's angle gains pi/2, as in MMRotate.

    Args:
        boxes: ``[..., 5]`` as ``(cx, cy, w, h, angle)``, with any angle in radians.
        convention: ``'oc'``, ``'le90'`` or ``'le135'``.

    Returns:
        A new ``[..., 5]`` tensor.

    Example:
        >>> regularize_boxes(torch.tensor([50.0, 30, 10, 40, 0]), "le90")
        tensor([50.0000, 30.0000, 40.0000, 10.0000, -1.5708])
    """
    if boxes.shape[-1:] != (5,):
        raise ValueError(f"regularize_boxes: boxes must be [..., 5], got {list(boxes.shape)}.")
    x, y, w, h, angle = boxes.unbind(-1)
    if check_convention(convention) == "oc":
        lowest = _LOWEST_ANGLE[convention]
        turn = (angle - lowest) % math.pi
        keep = turn < math.pi / 2
        angle = torch.where(keep, turn, turn - math.pi / 2) + lowest
    else:
        keep = w > h
        angle = normalize_angle(torch.where(keep, angle, angle + math.pi / 2), convention)
    return torch.stack([x, y, torch.where(keep, w, h), torch.where(keep, h, w), angle], dim=-1)

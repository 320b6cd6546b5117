"""Rotated boxes and their angle conventions."""

# ruff: noqa: E402
from mmext.compat.mending import import_mmdet

# mmdet.structures imports mmcv.ops, which needs the extension.
import_mmdet()

from .angles import CONVENTIONS, check_convention, normalize_angle, regularize_boxes
from .corners import boxes_to_corners, corners_to_boxes
from .heading import HeadedBoxes
from .rotated_boxes import RotatedBoxes

__all__ = [
    "CONVENTIONS",
    "HeadedBoxes",
    "RotatedBoxes",
    "boxes_to_corners",
    "check_convention",
    "corners_to_boxes",
    "normalize_angle",
    "regularize_boxes",
]

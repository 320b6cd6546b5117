"""Pictures of rotated boxes."""

# ruff: noqa: E402
from mmext.compat.mending import import_mmdet

import_mmdet()

from .visualizer import RotatedVisualizer

__all__ = ["RotatedVisualizer"]

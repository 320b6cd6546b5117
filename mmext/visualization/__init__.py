"""Pictures of rotated boxes."""

# ruff: noqa: E402
from mmext.compat import install_mmcv_ext

install_mmcv_ext()

from .visualizer import RotatedVisualizer

__all__ = ["RotatedVisualizer"]

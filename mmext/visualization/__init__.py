"""Pictures of rotated boxes, and the parts that HTML pages share."""

from typing import TYPE_CHECKING

from mmext.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from .visualizer import RotatedVisualizer

__all__ = ["RotatedVisualizer"]

# It needs MMDetection, which the pages do without.
__getattr__ = lazy_exports(__name__, {".visualizer": ["RotatedVisualizer"]})

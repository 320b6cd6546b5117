"""Layers, task modules, heads and detectors. Importing the package registers them."""

# ruff: noqa: E402
from mmext.compat import install_mmcv_ext

# mmdet.models imports mmcv.ops, which needs the extension.
install_mmcv_ext()

from .detectors import S2ANet
from .heads import S2AHead, S2ARefineHead
from .layers import AlignConv, ORConv2d, RotationInvariantPooling
from .pretrained import Pretrained
from .task_modules import (
    DeltaXYWHTRBBoxCoder,
    PriorBoxGenerator,
    RBboxOverlaps2D,
    RotatedAnchorGenerator,
)

__all__ = [
    "AlignConv",
    "DeltaXYWHTRBBoxCoder",
    "ORConv2d",
    "Pretrained",
    "PriorBoxGenerator",
    "RBboxOverlaps2D",
    "RotatedAnchorGenerator",
    "RotationInvariantPooling",
    "S2AHead",
    "S2ANet",
    "S2ARefineHead",
]

"""Anchor generators, box coders and IoU calculators, behind MMDetection's interfaces."""

from .delta_coder import DeltaXYWHTRBBoxCoder
from .iou_calculator import RBboxOverlaps2D
from .prior_box_generator import PriorBoxGenerator
from .rotated_anchor_generator import RotatedAnchorGenerator

__all__ = ["DeltaXYWHTRBBoxCoder", "PriorBoxGenerator", "RBboxOverlaps2D", "RotatedAnchorGenerator"]

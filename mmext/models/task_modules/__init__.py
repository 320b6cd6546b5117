"""Anchor generators, assigners, box coders and IoU calculators, behind MMDetection's interfaces."""

from .delta_coder import DeltaXYWHTRBBoxCoder
from .iou_calculator import RBbox2HBboxOverlaps2D, RBboxOverlaps2D
from .max_iou_assigner import MaxIoUAssigner
from .midpoint_offset_coder import MidpointOffsetCoder
from .prior_box_generator import PriorBoxGenerator
from .rotated_anchor_generator import RotatedAnchorGenerator
from .task_aligned_assigner import TaskAlignedRotatedAssigner

__all__ = [
    "DeltaXYWHTRBBoxCoder",
    "MaxIoUAssigner",
    "MidpointOffsetCoder",
    "PriorBoxGenerator",
    "RBbox2HBboxOverlaps2D",
    "RBboxOverlaps2D",
    "RotatedAnchorGenerator",
    "TaskAlignedRotatedAssigner",
]

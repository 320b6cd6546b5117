"""Losses between rotated boxes, behind MMDetection's interface."""

from .gaussian_losses import GDLoss, ProbIoULoss
from .rotated_iou_loss import RotatedIoULoss

__all__ = ["GDLoss", "ProbIoULoss", "RotatedIoULoss"]

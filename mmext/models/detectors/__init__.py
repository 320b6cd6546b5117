"""Detectors."""

from .oriented_rcnn import OrientedRCNN
from .s2anet import S2ANet

__all__ = ["OrientedRCNN", "S2ANet"]

"""Detectors."""

from .obbnet import OBBNet
from .oriented_rcnn import OrientedRCNN
from .s2anet import S2ANet

__all__ = ["OBBNet", "OrientedRCNN", "S2ANet"]

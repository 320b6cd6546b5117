"""RoI extractors, behind the interface of MMDetection's RoI heads."""

from .or_roi_extractor import ORRoIExtractor
from .roi_extractor import RoIExtractor

__all__ = ["ORRoIExtractor", "RoIExtractor"]

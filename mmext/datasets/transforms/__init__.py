"""Pipeline steps for images with rotated boxes. Angles in their arguments are in degrees."""

from .box_type import ConvertRotatedBoxType
from .crop import RandomRotatedCrop
from .loading import LoadImage, LoadRotatedAnnotations
from .rotate import RandomRotate

__all__ = [
    "ConvertRotatedBoxType",
    "LoadImage",
    "LoadRotatedAnnotations",
    "RandomRotate",
    "RandomRotatedCrop",
]

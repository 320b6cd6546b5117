"""Pipeline steps for images with rotated boxes. Angles in their arguments are in degrees."""

from .crop import RandomRotatedCrop
from .loading import LoadImage, LoadRotatedAnnotations
from .rotate import RandomRotate

__all__ = ["LoadImage", "LoadRotatedAnnotations", "RandomRotate", "RandomRotatedCrop"]

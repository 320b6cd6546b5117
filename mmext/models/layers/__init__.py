"""Network layers built on mmext's operators."""

from .align_conv import AlignConv
from .or_conv import ORConv2d
from .rotation_pooling import RotationInvariantPooling

__all__ = ["AlignConv", "ORConv2d", "RotationInvariantPooling"]

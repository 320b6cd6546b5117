"""Network layers built on mmext's operators and its convolution arithmetic."""

from .align_conv import AlignConv
from .or_conv import ORConv2d
from .padded_conv import PaddedConv1d, PaddedConv2d, PaddedConv3d
from .padded_conv_transpose import (
    PaddedConvTranspose1d,
    PaddedConvTranspose2d,
    PaddedConvTranspose3d,
)
from .rotation_pooling import RotationInvariantPooling

__all__ = [
    "AlignConv",
    "ORConv2d",
    "PaddedConv1d",
    "PaddedConv2d",
    "PaddedConv3d",
    "PaddedConvTranspose1d",
    "PaddedConvTranspose2d",
    "PaddedConvTranspose3d",
    "RotationInvariantPooling",
]

"""Small tools that need nothing from OpenMMLab. Only ``devices`` imports torch."""

from .conv_arithmetic import (
    conv_input_length,
    conv_input_length_range,
    conv_output_length,
    conv_padding,
    deconv_output_length,
)
from .errors import UserError
from .files import atomic_write
from .tables import format_table

write_whole = atomic_write
"""Another name for :func:`atomic_write`."""

__all__ = [
    "UserError",
    "atomic_write",
    "conv_input_length",
    "conv_input_length_range",
    "conv_output_length",
    "conv_padding",
    "deconv_output_length",
    "format_table",
    "write_whole",
]

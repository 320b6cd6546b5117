"""Small tools that need nothing from OpenMMLab. Only ``devices`` imports torch."""

from .conv_arithmetic import (
    conv_input_length,
    conv_input_length_range,
    conv_output_length,
    conv_padding,
    deconv_output_length,
)
from .errors import UserError
from .files import write_whole
from .tables import format_table

__all__ = [
    "UserError",
    "conv_input_length",
    "conv_input_length_range",
    "conv_output_length",
    "conv_padding",
    "deconv_output_length",
    "format_table",
    "write_whole",
]

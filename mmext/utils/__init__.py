"""Small tools that need neither torch nor OpenMMLab."""

from .errors import UserError
from .files import write_whole
from .tables import format_table

__all__ = ["UserError", "format_table", "write_whole"]

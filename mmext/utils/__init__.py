"""Small tools that need neither torch nor OpenMMLab."""

from .errors import UserError
from .files import write_whole

__all__ = ["UserError", "write_whole"]

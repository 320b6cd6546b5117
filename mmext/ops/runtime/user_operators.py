"""``--import``, by which a command learns of a user's own operators."""

from collections.abc import Sequence
from importlib import import_module

from mmext.utils import UserError


def import_operators(modules: Sequence[str]) -> None:
    for module in modules:
        try:
            import_module(module)
        except ImportError as error:
            raise UserError(f"Cannot import {module}: {error}. Put it on PYTHONPATH.") from error

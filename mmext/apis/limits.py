"""Refusing a command's numbers that are out of range, in messages that name the flag."""

import math
from numbers import Integral, Real
from typing import Any

from mmext.utils import UserError


def require_number(
    flag: str, value: Any, least: float, most: float = math.inf, *, whole: bool = False
) -> None:
    """Raise :class:`UserError` unless ``value`` is a number from ``least`` to ``most``."""
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most):
        span = f"of {least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
        raise UserError(f"{flag} must be a {'whole ' * whole}number {span}, got {value!r}.")

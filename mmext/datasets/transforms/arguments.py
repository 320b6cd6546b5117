"""Checks of the transforms' arguments, made when the pipeline is built."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from mmext.utils import UserError


def refuse(owner: object, name: str, expected: str, value: object) -> UserError:
    """Return the error for the argument ``name`` of the transform ``owner``."""
    return UserError(f"{type(owner).__name__}: {name} must be {expected}, got {value!r}.")


def are_numbers(values: Any) -> bool:
    """Return whether ``values`` is a non-empty sequence of finite numbers."""
    return (
        isinstance(values, Sequence)
        and len(values) > 0
        and all(isinstance(value, Real) and math.isfinite(value) for value in values)
    )


def fraction(owner: object, name: str, value: float) -> float:
    """Return ``value`` if it lies in [0, 1]."""
    if not are_numbers([value]) or not 0 <= value <= 1:
        raise refuse(owner, name, "a number from 0 to 1", value)
    return float(value)


def interval(owner: object, name: str, value: Any) -> tuple[float, float]:
    """Return ``value`` if it is ``(low, high)``."""
    if not are_numbers(value) or len(value) != 2 or value[0] > value[1]:
        raise refuse(owner, name, "a pair (low, high) of finite numbers, with low <= high", value)
    return float(value[0]), float(value[1])


def angle_interval(owner: object, value: float | Sequence[float]) -> tuple[float, float]:
    """Return ``angle_range`` as ``(low, high)``; a single number ``a`` means ``(-a, a)``."""
    if isinstance(value, int | float):
        value = (-abs(value), abs(value))
    return interval(owner, "angle_range", value)

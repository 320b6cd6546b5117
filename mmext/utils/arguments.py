"""Checks of the arguments of hooks, transforms, models and commands, with one form of message."""

import math
import operator
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from .errors import UserError


class Arguments:
    """Checks whose messages name the class of ``owner``, or nothing without one.

    Each returns the value that it is given, or raises :class:`UserError`.
    """

    def __init__(self, owner: object = None) -> None:
        self._prefix = "" if owner is None else f"{type(owner).__name__}: "

    def integer(self, name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
        if not (_is_finite(value) and isinstance(value, Integral) and least <= int(value) <= most):
            raise self.error(name, f"a whole number {_span(least, most)}", value)
        return int(value)

    def number(self, name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
        if not (_is_finite(value) and least <= value <= most):
            kind = "a finite number" if most == math.inf else "a number"
            raise self.error(name, f"{kind} {_span(least, most)}", value)
        return float(value)

    def fraction(self, name: str, value: Any) -> float:
        """A number from 0 to 1, such as a probability. True and False stand for its ends."""
        return self.number(name, int(value) if isinstance(value, bool) else value, 0, 1)

    def interval(self, name: str, value: Any) -> tuple[float, float]:
        if not are_numbers(value) or len(value) != 2 or value[0] > value[1]:
            raise self.error(name, "a pair (low, high) of finite numbers, with low <= high", value)
        return float(value[0]), float(value[1])

    def angle_interval(self, name: str, value: Any) -> tuple[float, float]:
        """An interval, where a single number ``a`` means ``(-a, a)``."""
        single = isinstance(value, int | float)
        return self.interval(name, (-abs(value), abs(value)) if single else value)

    def boolean(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool):
            raise self.error(name, "True or False", value)
        return value

    def choice(self, name: str, value: Any, *choices: str) -> str:
        if value not in choices:
            *others, last = map(repr, choices)
            raise self.error(name, f"{', '.join(others)} or {last}", value)
        return value

    def error(self, name: str, expected: str, value: Any) -> UserError:
        return UserError(f"{self._prefix}{name} must be {expected}, got {value!r}.")


def are_numbers(values: Any) -> bool:
    """Whether ``values`` is a non-empty sequence of finite numbers."""
    return (
        isinstance(values, Sequence)
        and len(values) > 0
        and all(isinstance(value, Real) and math.isfinite(value) for value in values)
    )


def check_keys(
    settings: Mapping[str, object], known: Sequence[str], name: str, required: Sequence[str] = ()
) -> None:
    """Refuse a key that would be ignored, which is most often a misspelt one, or a missing key."""
    for key in settings:
        if key not in known:
            raise UserError(f"{name} has no setting {key!r}. It takes: {', '.join(known)}.")
    for key in required:
        if key not in settings:
            raise UserError(f"{name} needs the setting {key!r}.")


def check_integer(name: str, argument: str, value: Any, least: int = 1) -> int:
    """Return ``value`` as an ``int``, or raise ``ValueError`` as torch's layers do.

    NumPy's integers pass; floats and booleans do not.
    """
    try:
        # Converting a size that torch.compile holds as a symbol would tie the graph to its value.
        number = value if isinstance(value, int) else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < least:
        raise ValueError(
            f"{name}: {argument} must be an integer of at least {least}, got {value!r}."
        )
    return number


def check_choice(name: str, argument: str, value: object, choices: Sequence[str]) -> None:
    """Raise ``ValueError``, as torch's layers do, for a value that is not among ``choices``."""
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name}: {argument} must be one of {listed}, got {value!r}.")


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _span(least: float, most: float) -> str:
    return f"of {least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"

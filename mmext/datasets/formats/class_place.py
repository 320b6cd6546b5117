"""Telling YOLO's lines, where the class comes first, from DOTA's, where it follows the corners."""

from collections.abc import Sequence

from .base import NUMBER, WHOLE_NUMBER

# A box that the border cuts may reach well outside the image.
_LARGEST_FRACTION = 2


def class_places(fields: list[str]) -> tuple[str, ...]:
    """Return where a line's class may be: ``'first'``, ``'last'``, both, or neither."""
    numeric = [bool(NUMBER.fullmatch(field.replace(",", "."))) for field in fields[:20]]
    if sum(numeric) < 4:
        return ()
    if not all(numeric):
        return ("last",) if not all(numeric[8:]) or numeric[0] else ("first",)
    first_nine = [float(field.replace(",", ".")) for field in fields[:9]]
    if len(fields) == 9:
        return _nine_numbers(first_nine)
    ends_whole = len(fields) == 10 and all(map(WHOLE_NUMBER.fullmatch, fields[8:]))
    # YOLO's line with a whole number after it must not pass for DOTA's, shifted by one.
    return ("last",) if ends_whole and "last" in _nine_numbers(first_nine) else ("first",)


def are_fractions(corners: Sequence[float]) -> bool:
    """Tell whether coordinates are small enough to be fractions of the image."""
    return max(map(abs, corners)) <= _LARGEST_FRACTION


def _nine_numbers(values: list[float]) -> tuple[str, ...]:
    """Tell YOLO from DOTA with a number for a class and no difficulty."""
    can_lead, can_trail = (value.is_integer() and value >= 0 for value in (values[0], values[8]))
    if not can_trail or are_fractions(values[1:]):
        return ("first",)
    if not can_lead:
        return ("last",)
    first, last = _skew(values[1:]), _skew(values[:8])
    return ("first",) if 2 * first < last else ("last",) if 2 * last < first else ("first", "last")


def _skew(values: list[float]) -> float:
    """Return how far four corners, in any order, are from a parallelogram."""
    a, b, c, d = map(complex, values[::2], values[1::2])
    gaps = a + c - b - d, a + b - c - d, a + d - b - c
    return min(abs(gap.real) + abs(gap.imag) for gap in gaps)

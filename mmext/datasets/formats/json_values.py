"""Parsing a JSON label file, and reading names and numbers from its values."""

import json
from pathlib import Path
from typing import Any

from mmext.utils import UserError

from ..io.text import read_text
from .base import MAX_COORDINATE, BadObject, parse_coordinate

MAX_JSON_BYTES = 2**31
"""The largest JSON file; that of COCO's own training split is under a quarter of it."""

_LISTS_OF_OBJECTS = {"annotations", "shapes"}


def read_json(path: Path) -> Any:
    """Return a file's value.

    Raises:
        UserError: The file is broken or past a limit.
    """
    try:
        return json.loads(read_text(path, MAX_JSON_BYTES), object_pairs_hook=_checked_dict)
    except ValueError as error:
        raise UserError(f"{path}: broken JSON ({error}). Correct it, or export it again.") from None
    except RecursionError:
        raise UserError(f"{path}: nested too deeply. Check that it is a label file.") from None


def _checked_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # Of two lists of annotations, json would keep the last and say nothing.
    result = dict(pairs)
    if len(result) < len(pairs) and _LISTS_OF_OBJECTS & result.keys():
        raise ValueError("a key beside the list of objects is there twice")
    return result


def text_field(entry: Any, key: str) -> str:
    """Return a name or an id as text, so that 7, 7.0 and "7" are one id."""
    value = entry.get(key) if isinstance(entry, dict) else None
    text = str(value).strip() if isinstance(value, str | int | float) else ""
    # JSON can spell half of a surrogate pair, which cannot be printed or stored.
    if not text or not (text.isascii() or text.encode(errors="replace").decode() == text):
        raise BadObject(f"{key} is missing or is not plain text or a number. Correct it")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else text


def class_field(entry: Any, key: str) -> str:
    """Return a class name, with single spaces."""
    return " ".join(text_field(entry, key).split())


def numbers(values: Any, name: str) -> list[float]:
    """Return a list of coordinates, which messages call ``name``."""
    if not isinstance(values, list):
        raise BadObject(f"{name} is not a list of numbers. Correct it")
    return [
        value
        if type(value) in (int, float) and abs(value) <= MAX_COORDINATE
        else parse_coordinate(str(value).strip(), f"a value in {name}")
        for value in values
    ]


def flat_points(points: Any, name: str) -> list[float]:
    """Return ``x1, y1, x2, y2...`` from a list of ``[x, y]``."""
    if not isinstance(points, list) or not all(type(p) is list and len(p) == 2 for p in points):
        raise BadObject(f"{name} is not a list of [x, y]. Correct it")
    return numbers([value for point in points for value in point], name)

"""The reader of DOTA label files: a line of ``x1 y1 ... x4 y4 class [difficulty]`` per object."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmext.utils import UserError

from .labels import ClassIndex, Labels, quote, read_lines

MAX_COORDINATE = 1e6
"""The largest coordinate, in pixels. Boxes are float32, which is good to 1/16 px there."""

_LAYOUT = "x1 y1 x2 y2 x3 y3 x4 y4 class [difficulty]"
# Stricter than float(), which also takes 'nan', 'inf' and '1_0'.
_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?")
_DIFFICULTY = re.compile(r"(\d{1,3})(?:\.0*)?")
# As 'imagesource:GoogleEarth', 'gsd:0.146' and 'acquisition dates:2017-08-13'.
_HEADER = re.compile(r"[^\W\d][\w -]{0,40}:")
# The space tells a comment from a spreadsheet's '#VALUE!' in place of the first coordinate.
_COMMENT = re.compile(r"#(?: |$)")


class _BadLine(Exception):
    """The cause and the remedy, to which the caller adds the file and the line."""


def read_dota_labels(path: str | os.PathLike[str], classes: Sequence[str] | ClassIndex) -> Labels:
    """Read one image's label file.

    ``name:value`` headers above the first object, blank lines and ``# comments`` are passed over.
    Spaces, tabs, commas or semicolons separate the fields. A missing difficulty is 0. Class names
    match as :class:`ClassIndex` says. An empty file has no objects.

    Raises:
        UserError: Any other line is not exactly one object of one of ``classes``, or the file
            is refused by :func:`read_lines`.
    """
    path = Path(path)
    index = classes if isinstance(classes, ClassIndex) else ClassIndex(classes)
    corners: list[list[float]] = []
    rows: list[tuple[int, int, int]] = []
    for number, line in enumerate(read_lines(path), start=1):
        # Full-width digits and commas, and the typeset minus sign, mean what they show.
        line = unicodedata.normalize("NFKC", line).replace("\N{MINUS SIGN}", "-").strip()
        if not line.strip(",; \t") or _COMMENT.match(line):
            continue
        if not rows and _is_header(line):
            continue
        try:
            fields = _split(line)
            corners.append(_coordinates(fields, line))
            rows.append((*_class_and_difficulty(fields[8:], index), number))
        except _BadLine as error:
            raise UserError(f"{path}, line {number}: {error}.") from None

    class_ids, difficulty, lines = np.array(rows, dtype=np.int64).reshape(-1, 3).T
    labels = Labels(np.array(corners).reshape(-1, 4, 2), class_ids, difficulty, lines)
    # Fractions overshoot 1 a little where an object is cut by the border.
    if labels.has_area().any() and np.abs(labels.corners).max() < 1.5:
        raise UserError(
            f"{path}, line {lines[0]}: the coordinates look like fractions of the image, but "
            "DOTA labels are in pixels. Multiply them by the image's width and height."
        )
    return labels


def _is_header(line: str) -> bool:
    # A lost line end joins the first object to its header, and must not hide it.
    return bool(_HEADER.match(line)) and len(_NUMBER.findall(line[:1000])) < 8


def _split(line: str) -> list[str]:
    for separator in ";,":
        if line.count(separator) >= 8:
            fields = [_unquote(field) for field in line.rstrip(separator).split(separator)]
            # Decimal commas also give eight commas, but with spaces inside the fields.
            if all(len(field.split()) <= 1 for field in fields[:8]):
                return fields
    return [_unquote(field) for field in line.split()]


def _unquote(field: str) -> str:
    field = field.strip()
    return field[1:-1] if len(field) > 1 and field[0] == field[-1] == '"' else field


def _coordinates(fields: list[str], line: str) -> list[float]:
    if len(fields) < 9:
        raise _BadLine(
            f"expected '{_LAYOUT}', got {len(fields)} field(s): {quote(line)}. "
            "Complete the line, or begin it with '# ' if it is not an object"
        )
    values = []
    for position, field in enumerate(fields[:8], start=1):
        if not _NUMBER.fullmatch(field):
            raise _BadLine(
                f"coordinate {position} is {quote(field)}, not a finite number such as 12.5. "
                f"Write the line as '{_LAYOUT}', or begin it with '# ' if it is not an object"
            )
        values.append(float(field))
        if abs(values[-1]) > MAX_COORDINATE:
            raise _BadLine(
                f"coordinate {position} is {quote(field)}, beyond the limit of "
                f"{MAX_COORDINATE:,.0f}. Give coordinates in pixels of the image"
            )
    return values


def _class_and_difficulty(fields: list[str], index: ClassIndex) -> tuple[int, int]:
    # A name may hold spaces and end in a number ('boeing 737'), so both readings are tried.
    whole, head = _unquote(" ".join(fields)), _unquote(" ".join(fields[:-1]))
    whole_id, head_id = index.find(whole), index.find(head)
    difficulty = _DIFFICULTY.fullmatch(fields[-1]) if head else None
    if difficulty and head_id is not None:
        if whole_id is not None:
            raise _BadLine(
                f"{quote(whole)} is either that class, or {quote(head)} with the difficulty "
                f"{fields[-1]}. Rename one of the two classes"
            )
        return head_id, int(difficulty[1])
    if whole_id is not None:
        return whole_id, 0
    if head_id is not None and (_NUMBER.fullmatch(fields[-1]) or fields[-1].lower() == "nan"):
        raise _BadLine(
            f"the difficulty is {quote(fields[-1])}. Write a whole number (0 for an ordinary "
            "object, 1 for a difficult one), or leave it out"
        )
    if _NUMBER.fullmatch(fields[0]) and index.find(fields[0]) is None:
        raise _BadLine(
            f"expected a class name after eight coordinates, got {quote(whole)}. Write the line "
            f"as '{_LAYOUT}', with one of: {', '.join(index.classes)}"
        )
    raise _BadLine(index.explain_unknown(head if difficulty else whole))

"""YOLO OBB: a line of ``class_index x1 y1 ... x4 y4`` per object, as fractions or in pixels."""

from collections.abc import Sequence
from pathlib import Path

from ..messages import quote
from .base import NUMBER, BadObject, LabelFile, RawObject
from .text_rows import corner_fields, read_rows

MAX_CLASSES = 10_000

_LAYOUT = "class_index x1 y1 x2 y2 x3 y3 x4 y4"
# A box that the border cuts may reach well outside the image.
_LARGEST_FRACTION = 2
_OTHER_KINDS = {
    5: "That is an upright YOLO box, which has no angle: export the labels as YOLO OBB",
    6: "A centre, a size and an angle have no agreed units: export the labels as YOLO OBB",
    10: "If the last field is a score or a difficulty, remove it",
}


def read(path: Path) -> LabelFile:
    """Read one image's file, with the coordinates as they stand. A tag is the class index."""
    return read_rows(path, _parse)


def _parse(fields: list[str], line: str, number: int) -> RawObject:
    if len(fields) != 9:
        remedy = "Give four corners, or begin the line with '# ' if it is not an object"
        raise BadObject(
            f"expected '{_LAYOUT}', got {len(fields)} field(s): {quote(line)}. "
            f"{_OTHER_KINDS.get(len(fields), remedy)}"
        )
    # NumPy's savetxt writes the index as 1.000000000000000000e+00.
    index = float(fields[0]) if NUMBER.fullmatch(fields[0]) else -1.0
    if not (index.is_integer() and 0 <= index < MAX_CLASSES):
        raise BadObject(
            f"the class index is {quote(fields[0])}. Write the line as '{_LAYOUT}', with a whole "
            f"number from 0 to {MAX_CLASSES - 1:,} first"
        )
    return RawObject(corner_fields(fields[1:], _LAYOUT), (str(int(index)),), number)


def are_fractions(corners: Sequence[float]) -> bool:
    """Tell whether coordinates are small enough to be fractions of the image."""
    return max(map(abs, corners)) <= _LARGEST_FRACTION


def mostly_fractions(files: Sequence[LabelFile]) -> bool:
    """Tell whether a split is normalised. Most objects decide, so that one slip cannot."""
    votes = [are_fractions(one.corners) for file in files for one in file.objects]
    return 2 * sum(votes) >= len(votes)


def drop_other_units(file: LabelFile, normalised: bool) -> None:
    """Turn each object that is not in the split's units into an error."""
    units = ["pixels", "fractions of the image"]
    kept = []
    with file.recording_errors():
        for one in file.objects:
            with file.at(one.line):
                if any(one.corners) and are_fractions(one.corners) != normalised:
                    raise BadObject(
                        f"these coordinates look like {units[not normalised]}, but the split's "
                        f"are {units[normalised]}. Correct the line"
                    )
                kept.append(one)
    file.objects = kept


def scale(file: LabelFile, width: int, height: int) -> None:
    """Turn fractions into pixels."""
    sides = (width, height) * 4
    file.objects = [
        one._replace(corners=[value * side for value, side in zip(one.corners, sides, strict=True)])
        for one in file.objects
    ]

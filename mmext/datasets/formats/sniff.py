"""Sniffing the format of label files from their contents."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from mmext.utils import UserError

from .base import NUMBER, WHOLE_NUMBER, BadObject
from .text_rows import object_lines, split_fields
from .xml_elements import read_xml
from .yolo import are_fractions

_ENOUGH_VOTES = 100


def sniff_format(paths: Sequence[Path]) -> str | None:
    """Return the format of most of these files, which have one suffix; None if all are blank.

    Raises:
        UserError: The lines read equally well as DOTA and as YOLO.
    """
    votes: Counter[str] = Counter()
    for path in paths:
        # The reader reports a broken file.
        with contextlib.suppress(UserError, BadObject):
            votes.update(_xml_votes(path) if path.suffix.lower() == ".xml" else _text_votes(path))
        if votes.total() - votes["either"] >= _ENOUGH_VOTES:
            break
    if votes.pop("either", 0) and not votes:
        raise UserError(
            f"{paths[0].parent}: the lines have nine whole numbers, and the class could be the "
            "first (YOLO) or the last (DOTA). Say which, with format='yolo' or format='dota' in "
            "a config, or with a command's --format."
        )
    return votes.most_common(1)[0][0] if votes else None


def _xml_votes(path: Path) -> list[str]:
    root = read_xml(path)
    if root is None:
        return []
    if root.tag == "hrsc_image":
        return ["hrsc"]
    tags = {element.tag for element in root.iter()}
    return ["dior"] if "x_left_top" in tags else ["rolabelimg"] if "object" in tags else []


def _text_votes(path: Path) -> Iterable[str]:
    for _, line in itertools.islice(object_lines(path), 10):
        fields = split_fields(line)
        numeric = [bool(NUMBER.fullmatch(field.replace(",", "."))) for field in fields[:20]]
        if sum(numeric) < 4:
            continue
        if not all(numeric):
            yield "dota" if not all(numeric[8:]) or numeric[0] else "yolo"
        elif len(fields) == 9:
            yield _nine_numbers([float(field.replace(",", ".")) for field in fields])
        else:
            ends_whole = len(fields) == 10 and all(map(WHOLE_NUMBER.fullmatch, fields[8:]))
            # YOLO's line with a whole number after it must not pass for DOTA's, shifted by one.
            first_nine = [float(field.replace(",", ".")) for field in fields[:9]]
            yield "dota" if ends_whole and _nine_numbers(first_nine) != "yolo" else "yolo"


def _nine_numbers(values: list[float]) -> str:
    """Tell YOLO from DOTA with a number for a class and no difficulty."""
    can_lead, can_trail = (value.is_integer() and value >= 0 for value in (values[0], values[8]))
    if not can_trail or are_fractions(values[1:]):
        return "yolo"
    if not can_lead:
        return "dota"
    as_yolo, as_dota = _skew(values[1:]), _skew(values[:8])
    return "yolo" if 2 * as_yolo < as_dota else "dota" if 2 * as_dota < as_yolo else "either"


def _skew(values: list[float]) -> float:
    """Return how far four corners, in any order, are from a parallelogram."""
    a, b, c, d = map(complex, values[::2], values[1::2])
    gaps = a + c - b - d, a + b - c - d, a + d - b - c
    return min(abs(gap.real) + abs(gap.imag) for gap in gaps)

"""ICDAR's scene text: a line of ``x1,y1,...,x4,y4,transcription`` per word.

The set of 2013 has upright boxes: ``left top right bottom "transcription"``.
"""

import re
from collections.abc import Callable, Sequence

from mmext.registry import LABEL_FORMATS

from ..io.folders import IMAGE_SUFFIXES
from ..messages import quote
from .base import BadObject, LabelFile, RawObject, upright_corners
from .label_format import LabelFormat
from .sample import FileSample
from .text_rows import corner_fields, read_rows

CLASS = "text"
CORNERS = re.compile(r"^(?: *-?[\d.]+ *,){8}", re.M)
"""The start of one of its lines."""

_LAYOUT = "x1,y1,x2,y2,x3,y3,x4,y4,transcription"
_PREFIX = "gt_"
_UPRIGHT = re.compile(" *" + r"(-?\d+)[, ]+" * 4 + r'"(.*)"')
_ILLEGIBLE = "###"
_ILLEGIBLE_LINE = re.compile(rf"{CORNERS.pattern}(?:\w+,)? *{_ILLEGIBLE}\s*$", re.M)


@LABEL_FORMATS.register_module("icdar")
class Icdar(LabelFormat):
    """Every word is of one class, and an illegible one is ignored."""

    suffixes = (".txt",)

    def recognise(self, sample: FileSample) -> int:
        text = sample.start
        has_prefix = sample.path.name.startswith(_PREFIX) and (
            CORNERS.match(text) or _UPRIGHT.match(text)
        )
        has_mark = _ILLEGIBLE in text and (
            _ILLEGIBLE_LINE.search(text) or any(row[8:] == [_ILLEGIBLE] for row in sample.rows)
        )
        # A file without either sign reads as DOTA with commas, so one with a sign outvotes many.
        return 1000 * bool(has_prefix or has_mark)

    def read(self, file: LabelFile) -> None:
        read_rows(file, _parse)

    def image_stem(self, stem: str) -> str:
        # The copies that text detectors train on have img_1.jpg.txt.
        name, dot, suffix = stem.rpartition(".")
        return (name if dot + suffix.lower() in IMAGE_SUFFIXES else stem).removeprefix(_PREFIX)

    def class_names(self, files: Callable[[], Sequence[LabelFile]]) -> Sequence[str]:
        return [CLASS]


def _parse(fields: list[str], line: str, number: int) -> RawObject:
    if upright := _UPRIGHT.match(line):
        *sides, word = upright.groups()
        corners = upright_corners(*corner_fields(sides, _LAYOUT))
        return RawObject(corners, (CLASS,), number, crowd=word == _ILLEGIBLE)
    if len(fields) < 8:
        raise BadObject(f"expected ICDAR's '{_LAYOUT}', got {quote(line)}. Correct the line")
    corners = corner_fields(fields[:8], _LAYOUT)
    # MLT puts the name of the script before the transcription.
    return RawObject(corners, (CLASS,), number, crowd=fields[-1] == _ILLEGIBLE)

"""YOLO OBB: a line of ``class_index x1 y1 ... x4 y4`` per object, as fractions or in pixels."""

from collections.abc import Sequence
from pathlib import Path

from mmext.registry import LABEL_FORMATS

from ..io.images import image_size
from ..messages import quote
from .base import NUMBER, BadObject, LabelFile, RawObject
from .class_place import are_fractions, class_places
from .label_format import ImageObjects, LabelFormat
from .sample import FileSample
from .text_rows import corner_fields, read_rows

MAX_CLASSES = 10_000

_LAYOUT = "class_index x1 y1 x2 y2 x3 y3 x4 y4"
_OTHER_KINDS = {
    5: "That is an upright YOLO box, which has no angle: export the labels as YOLO OBB",
    6: "A centre, a size and an angle have no agreed units: export the labels as YOLO OBB",
    10: "If the last field is a score or a difficulty, remove it",
}


@LABEL_FORMATS.register_module("yolo")
class Yolo(LabelFormat):
    """A tag is the class index. Most objects decide the units, so that one slip cannot."""

    suffixes = (".txt",)
    fallback = True
    numbered_classes = True

    def recognise(self, sample: FileSample) -> int:
        return sum("first" in class_places(fields) for fields in sample.rows)

    def read(self, file: LabelFile) -> None:
        read_rows(file, _parse)

    def check_split(self, files: Sequence[LabelFile]) -> None:
        votes = [are_fractions(one.corners) for file in files for one in file.objects]
        _keep_units(files, normalised=2 * sum(votes) >= len(votes))

    def to_pixels(self, file: LabelFile, image: Path) -> None:
        if file.notes.get("normalised") and file.objects:
            file.scale(*image_size(image))
        file.in_pixels = True

    def encode(self, images: Sequence[ImageObjects], classes: Sequence[str], path: Path) -> str:
        (image,) = images
        rows = zip(image.class_ids, (image.corners / image.size).reshape(-1, 8), strict=True)
        return "".join(f"{n} {' '.join(f'{x:.8f}' for x in row)}\n" for n, row in rows)


@LABEL_FORMATS.register_module("yolo-pixels")
class YoloPixels(Yolo):
    """YOLO that is known to be in pixels."""

    name = "yolo"

    def check_split(self, files: Sequence[LabelFile]) -> None:
        pass


@LABEL_FORMATS.register_module(["yolo-normalised", "yolo-normalized"])
class YoloNormalised(Yolo):
    """YOLO that is known to be in fractions."""

    name = "yolo"

    def check_split(self, files: Sequence[LabelFile]) -> None:
        _keep_units(files, normalised=True)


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


def _keep_units(files: Sequence[LabelFile], normalised: bool) -> None:
    """Turn each object that is not in the split's units into an error."""
    units = ["pixels", "fractions of the image"]
    for file in files:
        file.notes["normalised"] = normalised
        objects, file.objects = file.objects, []
        with file.recording_errors():
            for one in objects:
                with file.at(one.line):
                    if any(one.corners) and are_fractions(one.corners) != normalised:
                        raise BadObject(
                            f"these coordinates look like {units[not normalised]}, but the "
                            f"split's are {units[normalised]}. Correct the line"
                        )
                    file.objects.append(one)

"""YOLO OBB and polygons: a line of ``class_index x1 y1 x2 y2 ...``, as fractions or in pixels."""

from collections.abc import Sequence
from pathlib import Path

from mmext.registry import LABEL_FORMATS

from ..io.images import image_size
from ..messages import quote
from .base import NUMBER, BadObject, LabelFile, RawObject, box_corners
from .class_place import are_fractions, class_places
from .label_format import ImageObjects, LabelFormat
from .sample import FileSample
from .text_rows import corner_fields, read_rows

MAX_CLASSES = 10_000

_LAYOUT = "class_index x1 y1 x2 y2 x3 y3 x4 y4"
# Each key point has a third number, which is 2 if it is visible.
_VISIBILITIES = {2}, {0, 2}, {1, 2}, {0, 1, 2}
_OTHER_KINDS = {
    5: "That is an upright YOLO box, which has no angle: export the labels as YOLO OBB",
    6: "A centre, a size and an angle have no agreed units: export the labels as YOLO OBB",
    7: "If the last field is a score, export the labels as YOLO OBB without it",
    10: "If the last field is a score or a difficulty, remove it",
}


@LABEL_FORMATS.register_module(["yolo", "yolo-obb"])
class Yolo(LabelFormat):
    """A tag is the class index. Most objects decide the units, so that one slip cannot."""

    name = "yolo"
    suffixes = (".txt",)
    fallback = True
    numbered_classes = True
    omits_empty = True

    def recognise(self, sample: FileSample) -> int:
        return sum("first" in class_places(fields) for fields in sample.rows)

    def read(self, file: LabelFile) -> None:
        read_rows(file, _parse)

    def check_split(self, files: Sequence[LabelFile]) -> None:
        objects = [one.corners for file in files for one in file.objects]
        votes = sum(map(are_fractions, objects))
        normalised = 2 * votes >= len(objects)
        if votes in (0, len(objects)) and all(len(one) >= 8 for one in objects):
            for file in files:
                file.notes["normalised"] = normalised
        else:
            _settle(files, normalised)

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
    encode = LabelFormat.encode

    def check_split(self, files: Sequence[LabelFile]) -> None:
        _settle(files, normalised=None)


@LABEL_FORMATS.register_module(["yolo-normalised", "yolo-normalized"])
class YoloNormalised(Yolo):
    """YOLO that is known to be in fractions."""

    name = "yolo"

    def check_split(self, files: Sequence[LabelFile]) -> None:
        _settle(files, normalised=True)


def _parse(fields: list[str], line: str, number: int) -> RawObject:
    if len(fields) < 5 or len(fields) % 2 == 0:
        raise BadObject(_explain(len(fields), f": {quote(line)}"))
    # NumPy's savetxt writes the index as 1.000000000000000000e+00.
    index = float(fields[0]) if NUMBER.fullmatch(fields[0]) else -1.0
    if not (index.is_integer() and 0 <= index < MAX_CLASSES):
        raise BadObject(
            f"the class index is {quote(fields[0])}. Write the line as '{_LAYOUT}', with a whole "
            f"number from 0 to {MAX_CLASSES - 1:,} first"
        )
    values = corner_fields(fields[1:], _LAYOUT)
    if len(values) > 8 and len(values) % 3 == 1 and set(values[6::3]) in _VISIBILITIES:
        raise BadObject("that is a box with key points, for poses. Export the labels as YOLO OBB")
    return RawObject(values, (str(int(index)),), number)


def _explain(count: int, shown: str = "") -> str:
    remedy = "Give four corners or a polygon, or begin the line with '# ' if it is not an object"
    return f"expected '{_LAYOUT}', got {count} field(s){shown}. {_OTHER_KINDS.get(count, remedy)}"


def _settle(files: Sequence[LabelFile], normalised: bool | None) -> None:
    """Turn each object that is not of the split's kind, or in its units, into an error.

    With None for ``normalised``, all are taken for pixels.
    """
    has_polygons = any(len(one.corners) > 8 for file in files for one in file.objects)
    units = ["pixels", "fractions of the image"]
    for file in files:
        file.notes["normalised"] = normalised
        objects, file.objects = file.objects, []
        with file.recording_errors():
            for one in objects:
                with file.at(one.line):
                    values = one.corners
                    if (
                        normalised is not None
                        and any(values)
                        and are_fractions(values) != normalised
                    ):
                        raise BadObject(
                            f"these coordinates look like {units[not normalised]}, but the "
                            f"split's are {units[normalised]}. Correct the line"
                        )
                    # Only among polygons are three points a triangle, and is an upright box meant.
                    if len(values) < 8 and not has_polygons:
                        raise BadObject(_explain(len(values) + 1))
                    if len(values) == 4:
                        x, y, width, height = values
                        one = one._replace(corners=box_corners(x, y, width, height, 0))
                    file.objects.append(one)

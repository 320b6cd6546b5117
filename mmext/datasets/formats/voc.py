"""roLabelImg, DIOR-R and RSDD-SAR: Pascal VOC's XML, each with its own kind of ``robndbox``."""

import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path

from mmext.registry import LABEL_FORMATS

from ..io.raster import open_raster
from .base import BadObject, LabelFile, RawObject, box_corners, parse_flag, stated_size
from .label_format import LabelFormat
from .sample import FileSample
from .xml_elements import (
    Element,
    child_numbers,
    child_text,
    only_child,
    read_objects,
    rotated_box_corners,
)

_DIOR_CORNERS = [
    f"{axis}_{corner}"
    for corner in ("left_top", "right_top", "right_bottom", "left_bottom")
    for axis in "xy"
]
# Tags in which other tools give an angle or an outline.
_ROTATION_TAGS = re.compile(r"angle|theta|rot(?:at\w+)?|r_?b?box|obb|poly\w*|points?|quad\w*")
_EXIF, _EXIF_WITHIN = re.compile(rb"Exif\0\0|eXIf"), 4096
_IGNORES_EXIF = (
    "have an EXIF orientation, by which mmext turns them and roLabelImg does not, so their boxes "
    "may miss their objects. If `mmext check-data` draws them so, remove the tag, as with "
    "`exiftool -Orientation= FOLDER`"
)


@LABEL_FORMATS.register_module("rolabelimg")
class RoLabelImg(LabelFormat):
    """A centre, a size and radians. It also takes the boxes that converters put in VOC's XML."""

    suffixes = (".xml",)
    fallback = True

    def recognise(self, sample: FileSample) -> int:
        return "object" in sample.tags

    def read(self, file: LabelFile) -> None:
        root, objects = read_objects(file.path, "annotation", "object", "robndbox", "bndbox")
        read_size(file, root)
        # roLabelImg gives every object a type, and labelImg, which follows EXIF, gives none.
        file.notes["is_rolabelimg"] = next(root.iter("cx", "type"), None) is not None
        unread: list[Element] = []
        for one in objects:
            with file.at(one.sourceline):
                if not (name := child_text(one, "name")):
                    raise BadObject("the object has no <name>. Give it its class")
                difficulty = parse_flag(child_text(one, "difficult"), "<difficult>")
                corners = _rotated_corners(one, self._centred_corners)
                if corners is None:
                    corners = _upright_corners(one)
                    unread += [part for part in one.iterdescendants() if _holds_rotation(part)][:1]
                file.objects.append(RawObject(corners, (name,), one.sourceline, difficulty))
        if unread:
            file.report(
                unread[0].sourceline,
                f"<{unread[0].tag[:80]}> is not read, so {len(unread)} object(s) get their upright "
                "<bndbox>. Give each turned object a <robndbox>",
                "warning",
            )

    def doubt(self, file: LabelFile, image: Path) -> str | None:
        if not file.notes.get("is_rolabelimg") or not _has_exif(image):
            return None
        with open_raster(image) as raster:
            orientation, stored = raster.source.orientation, raster.source.size
            # Then the file comes from a tool that showed the image as we load it.
            was_turned = file.stated_size == raster.size != stored
        return None if orientation == 1 or was_turned else _IGNORES_EXIF

    def _centred_corners(self, box: Element) -> list[float]:
        return rotated_box_corners(box, "cx", "cy", "w", "h", "angle")


@LABEL_FORMATS.register_module("rsdd")
class Rsdd(RoLabelImg):
    """roLabelImg's tags, but the angle is that of the long side, which is ``<h>``."""

    fallback = False

    def recognise(self, sample: FileSample) -> int:
        return {"polarization", "robndbox", "cx"} <= sample.tags

    def _centred_corners(self, box: Element) -> list[float]:
        width, height = child_numbers(box, "w", "h")
        return rotated_box_corners(box, "cx", "cy", *("hw" if height > width else "wh"), "angle")


@LABEL_FORMATS.register_module("dior")
class Dior(RoLabelImg):
    """Four named corners."""

    fallback = False

    def recognise(self, sample: FileSample) -> int:
        return _DIOR_CORNERS[0] in sample.tags


def _has_exif(image: Path) -> bool:
    """Spare most images the parsing of their header. Cameras put EXIF data first."""
    with contextlib.suppress(OSError), open(image, "rb", buffering=0) as file:
        return bool(_EXIF.search(file.read(_EXIF_WITHIN)))
    return False


def read_size(file: LabelFile, root: Element) -> None:
    """Take the image's size from ``<size>``."""
    with file.at(root.sourceline):
        if (size := only_child(root, "size")) is not None:
            file.stated_size = stated_size(child_text(size, "width"), child_text(size, "height"))


def _holds_rotation(part: Element) -> bool:
    is_nonzero = len(part) or (part.text or "").strip().strip("-0.")
    return bool(_ROTATION_TAGS.fullmatch(part.tag) and is_nonzero)


def _rotated_corners(one: Element, centred: Callable[[Element], list[float]]) -> list[float] | None:
    box = only_child(one, "robndbox")
    if box is not None and any(child.tag in _DIOR_CORNERS for child in box):
        return child_numbers(box, *_DIOR_CORNERS)
    if box is not None and only_child(box, "x1") is None:
        return centred(box)
    # Converters put four corners in a <polygon> or the like, beside the upright box round them.
    for child in one:
        points = "".join(n for n in "012345" if only_child(child, f"x{n}") is not None)
        if points == "0123" or (points.endswith("4") and "0" not in points):
            numbers = "0123" if points == "0123" else "1234"
            return child_numbers(child, *(f"{axis}{n}" for n in numbers for axis in "xy"))
    return None


def _upright_corners(one: Element) -> list[float]:
    upright = only_child(one, "bndbox")
    is_rotated = one.find("robndbox") is not None or child_text(one, "type").lower() == "robndbox"
    if is_rotated or upright is None:
        raise BadObject("the object has no whole <robndbox>. Draw its box again, or delete it")
    left, top, right, bottom = child_numbers(upright, "xmin", "ymin", "xmax", "ymax")
    # CVAT exports a rotated box as the upright one, and its degrees as an attribute.
    degrees = [
        child_numbers(element, "value")[0]
        for element in one.iterdescendants()
        if element.tag == "attribute" and child_text(element, "name") == "rotation"
    ]
    centre = (left + right) / 2, (top + bottom) / 2
    return box_corners(*centre, abs(right - left), abs(bottom - top), math.radians(sum(degrees)))

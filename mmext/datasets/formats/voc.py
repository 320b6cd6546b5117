"""roLabelImg and DIOR-R: Pascal VOC's XML, with a ``robndbox`` of one kind or the other."""

import math
from pathlib import Path

from .objects import BadObject, LabelFile, RawObject, box_corners, flag, stated_size
from .xml_tree import Element, read_objects

_DIOR_CORNERS = [
    f"{axis}_{corner}"
    for corner in ("left_top", "right_top", "right_bottom", "left_bottom")
    for axis in "xy"
]
_NUMBERED_CORNERS = [f"{axis}{n}" for n in "1234" for axis in "xy"]


def read(path: Path) -> LabelFile:
    """Read one image's file. A tag is the class name."""
    file = LabelFile(path)
    with file.whole():
        root, objects = read_objects(path, "annotation", "object", {"robndbox", "bndbox"})
        with file.at(root.line):
            if size := root.find("size"):
                file.stated_size = stated_size(size.text("width"), size.text("height"))
        for one in objects:
            with file.at(one.line):
                if not (name := one.text("name")):
                    raise BadObject("the object has no <name>. Give it its class")
                difficulty = flag(one.text("difficult"), "<difficult>")
                file.objects.append(RawObject(_corners(one), (name,), one.line, difficulty))
    return file


def _corners(one: Element) -> list[float]:
    box = one.find("robndbox")
    if box and any(child.tag in _DIOR_CORNERS for child in box.children):
        return box.numbers(*_DIOR_CORNERS)
    if box and not box.find("x1"):
        return box.turned_box("cx", "cy", "w", "h", "angle")
    # Converters put four corners in a <polygon> or the like, beside the upright box round them.
    for child in one.children:
        if child.find("x4") and not child.find("x5") and not child.find("x0"):
            return child.numbers(*_NUMBERED_CORNERS)
    upright = one.find("bndbox")
    if box or upright is None or one.text("type").lower() == "robndbox":
        raise BadObject("the object has no whole <robndbox>. Draw its box again, or delete it")
    left, top, right, bottom = upright.numbers("xmin", "ymin", "xmax", "ymax")
    # CVAT exports a turned box as the upright one, and its degrees as an attribute.
    turns = [
        element.numbers("value")[0]
        for element in one.walk()
        if element.tag == "attribute" and element.text("name") == "rotation"
    ]
    centre = (left + right) / 2, (top + bottom) / 2
    return box_corners(*centre, abs(right - left), abs(bottom - top), math.radians(sum(turns)))

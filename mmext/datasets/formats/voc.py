"""roLabelImg and DIOR-R: Pascal VOC's XML, with a ``robndbox`` of one kind or the other."""

import math
import re
from pathlib import Path

from .base import BadObject, LabelFile, RawObject, box_corners, flag, stated_size
from .xml_elements import Element, read_objects

_DIOR_CORNERS = [
    f"{axis}_{corner}"
    for corner in ("left_top", "right_top", "right_bottom", "left_bottom")
    for axis in "xy"
]
_OTHER_TURN = re.compile(r"angle|theta|rot(?:at\w+)?|r_?b?box|obb|poly\w*|points?|quad\w*")


def read(path: Path) -> LabelFile:
    """Read one image's file. A tag is the class name."""
    file = LabelFile(path)
    with file.whole():
        root, objects = read_objects(path, "annotation", "object", {"robndbox", "bndbox"})
        with file.at(root.line):
            if size := root.find("size"):
                file.stated_size = stated_size(size.text("width"), size.text("height"))
        unread: list[Element] = []
        for one in objects:
            with file.at(one.line):
                if not (name := one.text("name")):
                    raise BadObject("the object has no <name>. Give it its class")
                difficulty = flag(one.text("difficult"), "<difficult>")
                corners = _turned_corners(one)
                if corners is None:
                    corners = _upright_corners(one)
                    unread += [part for part in one.walk() if _may_turn(part)][:1]
                file.objects.append(RawObject(corners, (name,), one.line, difficulty))
        if unread:
            file.report(
                unread[0].line,
                f"<{unread[0].tag[:80]}> is not read, so {len(unread)} object(s) get their upright "
                "<bndbox>. Give each turned object a <robndbox>",
                "warning",
            )
    return file


def _may_turn(part: Element) -> bool:
    return bool(_OTHER_TURN.fullmatch(part.tag) and (part.children or part.content().strip("-0.")))


def _turned_corners(one: Element) -> list[float] | None:
    box = one.find("robndbox")
    if box and any(child.tag in _DIOR_CORNERS for child in box.children):
        return box.numbers(*_DIOR_CORNERS)
    if box and not box.find("x1"):
        return box.turned_box("cx", "cy", "w", "h", "angle")
    # Converters put four corners in a <polygon> or the like, beside the upright box round them.
    for child in one.children:
        points = "".join(n for n in "012345" if child.find(f"x{n}"))
        if points == "0123" or (points.endswith("4") and "0" not in points):
            numbers = "0123" if points == "0123" else "1234"
            return child.numbers(*(f"{axis}{n}" for n in numbers for axis in "xy"))
    return None


def _upright_corners(one: Element) -> list[float]:
    upright = one.find("bndbox")
    if one.find("robndbox") or upright is None or one.text("type").lower() == "robndbox":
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

"""HRSC2016: XML with a centre, a size and radians per ship, and a tree of classes."""

from collections.abc import Callable, Sequence

import numpy as np

from mmext.registry import LABEL_FORMATS

from .base import NUMBER, LabelFile, RawObject, Tag, parse_flag, stated_size
from .label_format import LabelFormat
from .sample import FileSample
from .xml_elements import child_numbers, child_text, read_objects, rotated_box_corners

ROOT_CLASS = "ship"
_BOW = ("header_x", "header_y")

# The tree of the data set's sysdata.xml, by Class_ID less 100000000. The names are MMRotate's.
_FAMILIES = {
    (2, "aircraft carrier"): {
        5: "Nimitz",
        6: "Enterprise",
        12: "Kitty Hawk",
        13: "Kuznetsov",
        16: "Tarawa",
        31: "Ford-class",
        32: "Midway-class",
        33: "Invincible-class",
    },
    (3, "warcraft"): {
        7: "Arleigh Burke",
        8: "WhidbeyIsland",
        9: "Perry",
        10: "Sanantonio",
        11: "Ticonderoga",
        14: "Abukuma",
        15: "Austen",
        17: "Blue Ridge",
        19: "OXo|--)",
        28: "lute",
        29: "Medical",
    },
    (4, "merchant ship"): {
        18: "Container",
        20: "Car carrier([]==[])",
        22: "Hovercraft",
        24: "yacht",
        25: "CntShip(_|.--.--|_]=",
        26: "Cruise",
        30: "Car carrier(======|",
    },
    (27, "submarine"): {},
}
_NAMES: dict[str, Tag] = {
    str(100_000_000 + number): names
    for (family_number, family), kinds in _FAMILIES.items()
    for number, names in [
        (family_number, (family,)),
        *((number, (kind, family)) for number, kind in kinds.items()),
    ]
}


@LABEL_FORMATS.register_module("hrsc")
class Hrsc(LabelFormat):
    """A tag is the ``Class_ID``, then its names from narrow to wide."""

    suffixes = (".xml",)

    def recognise(self, sample: FileSample) -> int:
        return "hrsc_image" in sample.tags

    def class_names(self, files: Callable[[], Sequence[LabelFile]]) -> Sequence[str]:
        return [ROOT_CLASS]

    def read(self, file: LabelFile) -> None:
        root, objects = read_objects(file.path, "HRSC_Image", "HRSC_Object", "mbox_cx")
        with file.at(root.sourceline):
            file.stated_size = stated_size(
                child_text(root, "img_sizewidth"), child_text(root, "img_sizeheight")
            )
        for one in objects:
            with file.at(one.sourceline):
                corners = rotated_box_corners(
                    one, "mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang"
                )
                if all(NUMBER.fullmatch(child_text(one, tag)) for tag in _BOW):
                    corners = _from_bow(corners, child_numbers(one, *_BOW))
                number = child_text(one, "class_id")
                tag = (number, *_NAMES.get(number, ()), ROOT_CLASS)
                difficulty = parse_flag(child_text(one, "difficult"), "<difficult>")
                file.objects.append(RawObject(corners, tag, one.sourceline, difficulty))


def _from_bow(corners: list[float], bow: Sequence[float]) -> list[float]:
    """Start a box's corners with the end that is nearer the bow, which makes that its front."""
    points = np.reshape(corners, (4, 2))
    # The box's width lies along the ship, so its ends are the second side and the fourth.
    ahead = (bow - points.mean(axis=0)) @ (points[1] - points[0]) >= 0
    return np.roll(points, -1 if ahead else 1, axis=0).ravel().tolist()

"""The four corners of a COCO annotation, from its polygons, its mask or its box."""

import math
from collections.abc import Sequence
from typing import Any

from ..messages import quote
from .base import BadObject, box_corners, four_corners
from .json_values import numbers
from .masks import run_length_points

# Detectron2's BoxMode, as its number or its name.
_TWO_CORNERS, _CORNER_AND_SIZE, _ROTATED = ("0", "XYXY_ABS"), ("1", "XYWH_ABS"), ("4", "XYWHA_ABS")


def annotation_corners(
    annotation: dict[str, Any], detectron2: bool = False
) -> tuple[Sequence[float], bool]:
    """Return eight coordinates, and whether the annotation says anything about the angle.

    With ``detectron2``, five numbers are that library's box even without a ``bbox_mode``.
    """
    outline = annotation.get("segmentation")
    if isinstance(outline, dict):
        size = numbers(outline.get("size"), "the mask's size")
        return four_corners(run_length_points(outline.get("counts"), size)[:, ::-1].ravel()), True
    if outline and outline != [[]]:
        return four_corners(_polygon_points(outline)), True
    box = numbers(annotation.get("bbox") or [], "bbox")
    stated = annotation.get("bbox_mode")
    mode = None if stated is None else str(stated).removeprefix("BoxMode.").removesuffix(".0")
    if len(box) == 5 and (mode in _ROTATED or (mode is None and detectron2)):
        x, y, width, height, degrees = box
        return box_corners(x, y, width, height, -math.radians(degrees)), True
    if len(box) == 5 and mode is None:
        raise BadObject(
            "bbox has 5 numbers and no bbox_mode, and tools differ in what those mean. If they "
            'are Detectron2\'s centre, size and degrees anticlockwise, add "bbox_mode": 4, or '
            "give format='detectron2'. Otherwise give the corners as a polygon in segmentation"
        )
    if mode is not None and (len(box) != 4 or mode not in (*_TWO_CORNERS, *_CORNER_AND_SIZE)):
        raise BadObject(
            f"bbox has {len(box)} numbers and bbox_mode is {quote(mode)}. Give four with the mode "
            "0 or 1, or five with the mode 4"
        )
    if len(box) != 4:
        raise BadObject(
            f"there is no segmentation, and bbox has {len(box)} numbers instead of [x, y, width, "
            "height]. Give a turned box as the polygon of its corners, in segmentation"
        )
    # CVAT exports a rotated box as the upright one, and its degrees as an attribute.
    attributes = annotation.get("attributes")
    turn = attributes.get("rotation") if isinstance(attributes, dict) else None
    angle = 0 if turn is None else math.radians(numbers([turn], "rotation")[0])
    x, y, width, height = box
    if mode in _TWO_CORNERS:
        width, height = width - x, height - y
    return box_corners(x + width / 2, y + height / 2, width, height, angle), turn is not None


def _polygon_points(outline: Any) -> list[float]:
    """Return the points of all parts. Some tools leave out the list round a single part."""
    nested = isinstance(outline, list) and isinstance(outline[0], list)
    parts = [numbers(part, "segmentation") for part in (outline if nested else [outline])]
    values = [value for part in parts for value in part]
    if any(len(part) % 2 for part in parts) or len(values) < 6:
        raise BadObject(
            "a polygon needs an x and a y for each of three or more points, but segmentation has "
            f"{' + '.join(str(len(part)) for part in parts[:10])} numbers. Correct it"
        )
    return values

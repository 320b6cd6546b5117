"""The four corners of a COCO annotation, from its polygons, its mask or its box."""

import contextlib
import math
import re
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from ..io.images import MAX_IMAGE_PIXELS
from .base import MAX_COORDINATE, BadObject, box_corners, four_corners, parse_coordinate

# pycocotools reads past the end of a string whose last number is unfinished.
_COMPRESSED_COUNTS = re.compile(r"[0-o]*[0-O]")
_PIXEL_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float64)


def annotation_corners(annotation: dict[str, Any]) -> tuple[Sequence[float], bool]:
    """Return eight coordinates, and whether the annotation says anything about the angle."""
    outline = annotation.get("segmentation")
    if isinstance(outline, dict):
        return four_corners(_mask_points(outline).ravel().tolist()), True
    if outline and outline != [[]]:
        return four_corners(_polygon_points(outline)), True
    box = _numbers(annotation.get("bbox") or [], "bbox")
    if len(box) != 4:
        raise BadObject(
            f"there is no segmentation, and bbox has {len(box)} numbers instead of [x, y, width, "
            "height]. Give a turned box as the polygon of its corners, in segmentation"
        )
    # CVAT exports a rotated box as the upright one, and its degrees as an attribute.
    attributes = annotation.get("attributes")
    turn = attributes.get("rotation") if isinstance(attributes, dict) else None
    angle = 0 if turn is None else math.radians(_numbers([turn], "rotation")[0])
    x, y, width, height = box
    return box_corners(x + width / 2, y + height / 2, width, height, angle), turn is not None


def _numbers(values: Any, name: str) -> list[float]:
    if not isinstance(values, list):
        raise BadObject(f"{name} is not a list of numbers. Correct it")
    return [
        value
        if type(value) in (int, float) and abs(value) <= MAX_COORDINATE
        else parse_coordinate(str(value).strip(), f"a value in {name}")
        for value in values
    ]


def _polygon_points(outline: Any) -> list[float]:
    """Return the points of all parts. Some tools leave out the list round a single part."""
    nested = isinstance(outline, list) and isinstance(outline[0], list)
    parts = [_numbers(part, "segmentation") for part in (outline if nested else [outline])]
    values = [value for part in parts for value in part]
    if any(len(part) % 2 for part in parts) or len(values) < 6:
        raise BadObject(
            "a polygon needs an x and a y for each of three or more points, but segmentation has "
            f"{' + '.join(str(len(part)) for part in parts[:10])} numbers. Correct it"
        )
    return values


def _mask_points(rle: dict[str, Any]) -> np.ndarray:
    """Return the corners of the pixels on a run-length mask's outline, as ``[N, 2]``."""
    size = [int(side) for side in _numbers(rle.get("size"), "the mask's size")]
    if len(size) != 2 or min(size) < 1 or math.prod(size) > MAX_IMAGE_PIXELS:
        raise BadObject(
            "the mask's size is not a height and a width within the limit of "
            f"{MAX_IMAGE_PIXELS:,} pixels. Export it again"
        )
    mask = _decode_mask(rle.get("counts"), *size)
    if mask is None or not mask.any():
        raise BadObject("the mask's counts are empty or do not add up to its size. Export it again")
    # The mask is column-major. Its transpose needs no copy, and gives points as (y, x).
    contours, _ = cv2.findContours(mask.T, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return (np.concatenate(contours)[..., ::-1] + _PIXEL_CORNERS).reshape(-1, 2)


def _decode_mask(counts: Any, height: int, width: int) -> np.ndarray | None:
    """Return uint8 ``[height, width]``, or None unless the runs cover just that many pixels."""
    if isinstance(counts, list):
        if all(type(run) is int and run >= 0 for run in counts) and sum(counts) == height * width:
            values = (np.arange(len(counts)) % 2).astype(np.uint8)
            return values.repeat(counts).reshape(width, height).T
    elif isinstance(counts, str) and _COMPRESSED_COUNTS.fullmatch(counts):
        with contextlib.suppress(ValueError):
            mask = coco_mask.decode({"size": [height, width], "counts": counts})
            # pycocotools refuses runs that are too long. Short ones leave pixels uninitialised.
            if coco_mask.encode(mask)["counts"].decode() == counts:
                return mask
    return None

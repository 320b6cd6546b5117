"""The four corners of a COCO annotation, from its polygons, its mask or its box."""

import math
from typing import Any

import cv2
import numpy as np

from .base import MAX_COORDINATE, BadObject, box_corners, coordinate


def annotation_corners(annotation: dict[str, Any]) -> tuple[list[float], bool]:
    """Return eight coordinates, and whether the annotation says anything about the angle."""
    outline = annotation.get("segmentation")
    if isinstance(outline, dict):
        return _least_rectangle(_mask_points(outline)), True
    if outline and outline != [[]]:
        points = _polygon_points(outline)
        return points.ravel().tolist() if len(points) == 4 else _least_rectangle(points), True
    box = _numbers(annotation.get("bbox") or [], "bbox")
    if len(box) != 4:
        raise BadObject(
            f"there is no segmentation, and bbox has {len(box)} numbers instead of [x, y, width, "
            "height]. Give a turned box as the polygon of its corners, in segmentation"
        )
    # CVAT exports a turned box as the upright one, and its degrees as an attribute.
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
        else coordinate(str(value).strip(), f"a value in {name}")
        for value in values
    ]


def _polygon_points(outline: Any) -> np.ndarray:
    """Return the points of all parts. Some tools leave out the list round a single part."""
    nested = isinstance(outline, list) and isinstance(outline[0], list)
    parts = [_numbers(part, "segmentation") for part in (outline if nested else [outline])]
    values = [value for part in parts for value in part]
    if any(len(part) % 2 for part in parts) or len(values) < 6:
        raise BadObject(
            "a polygon needs an x and a y for each of three or more points, but segmentation has "
            f"{' + '.join(str(len(part)) for part in parts[:10])} numbers. Correct it"
        )
    points = np.array(values, np.float64).reshape(-1, 2)
    return points[:-1] if len(points) == 5 and (points[0] == points[-1]).all() else points


def _least_rectangle(points: np.ndarray) -> list[float]:
    # OpenCV works in float32, which is exact enough about the mean.
    mean = points.mean(axis=0)
    (x, y), size, degrees = cv2.minAreaRect((points - mean).astype(np.float32))
    return box_corners(x + mean[0], y + mean[1], size[0], size[1], math.radians(degrees))


def _mask_points(mask: dict[str, Any]) -> np.ndarray:
    """Return points with the same hull as a run-length mask, which is never drawn."""
    size, counts = _numbers(mask.get("size"), "the mask's size"), mask.get("counts")
    runs = _unpack_runs(counts) if isinstance(counts, str) else counts
    if not (
        len(size) == 2
        and min(size) >= 1
        and isinstance(runs, list)
        and all(type(run) is int and run >= 0 for run in runs)
        and sum(runs) == int(size[0]) * int(size[1])
        and any(runs[1::2])
    ):
        raise BadObject("the mask's counts are empty or do not add up to its size. Export it again")
    # Runs go down the columns, and every second one is the object.
    height, lengths = int(size[0]), np.array(runs, np.int64)
    filled = (np.arange(len(runs)) % 2 == 1) & (lengths > 0)
    last = lengths.cumsum()[filled] - 1
    first = last - lengths[filled] + 1
    # A run that wraps also has the foot and the head of the columns at its two ends.
    wraps = first // height < last // height
    second, final = (first[wraps] // height + 1) * height, last[wraps] // height * height
    pixels = np.concatenate([first, last, second - 1, second, final - 1, final])
    corners = np.stack(np.divmod(pixels, height), axis=1)[:, None] + [
        [0, 0],
        [1, 0],
        [1, 1],
        [0, 1],
    ]
    return corners.reshape(-1, 2).astype(np.float64)


def _unpack_runs(text: str) -> list[int] | None:
    """Decode COCO's string of counts, or return None. pycocotools does not check its input.

    A character holds five bits and a flag for more. Counts after the third are differences.
    """
    runs: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - 48
        if not 0 <= code < 64 or shift > 60:
            return None
        value |= (code & 31) << shift
        shift += 5
        if code < 32:
            value -= (1 << shift) if code & 16 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return None if shift else runs

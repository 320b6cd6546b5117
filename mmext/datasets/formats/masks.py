"""The outlines of masks, as labelling tools store them."""

import base64
import contextlib
import io
import math
import re
from typing import Any

import cv2
import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from ..io.images import MAX_IMAGE_PIXELS
from .base import BadObject

# pycocotools reads past the end of a string whose last number is unfinished.
_COMPRESSED_COUNTS = re.compile(r"[0-o]*[0-O]")
_PIXEL_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float64)


def run_length_points(counts: Any, size: list[float]) -> np.ndarray:
    """Return ``[N, 2]`` points round a mask whose runs go along the first of its two sides.

    The first coordinate is along that side: y in COCO's masks, and x in CVAT's.
    """
    sides = [int(side) for side in size]
    if len(sides) != 2 or min(sides) < 1 or math.prod(sides) > MAX_IMAGE_PIXELS:
        raise BadObject(
            "the mask's size is not a height and a width within the limit of "
            f"{MAX_IMAGE_PIXELS:,} pixels. Export it again"
        )
    mask = _decode_runs(counts, *sides)
    if mask is None or not mask.any():
        raise BadObject("the mask's counts are empty or do not add up to its size. Export it again")
    return _points_round(mask)


def png_mask_outline(data: Any, left: float, top: float) -> list[float]:
    """Return the outline of a PNG in base64, whose first pixel is at this place in the image."""
    mask = np.zeros((0, 0), np.uint8)
    errors = OSError, SyntaxError, TypeError, ValueError, Image.DecompressionBombError
    with contextlib.suppress(*errors):
        image = Image.open(io.BytesIO(base64.b64decode(data)), formats=["PNG"])
        mask = np.asarray(image.convert("L"))
    if not mask.any():
        raise BadObject("the mask is empty, or is no PNG in base64. Draw it again")
    return (_points_round(mask) + np.array([int(left), int(top)])).ravel().tolist()


def _points_round(mask: np.ndarray) -> np.ndarray:
    """Return the corners of the pixels on a mask's outline, as ``[N, 2]`` of column and row."""
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return (np.concatenate(contours) + _PIXEL_CORNERS).reshape(-1, 2)


def _decode_runs(counts: Any, along: int, across: int) -> np.ndarray | None:
    """Return uint8 ``[across, along]``, or None unless the runs cover just that many pixels."""
    if isinstance(counts, list):
        if all(type(run) is int and run >= 0 for run in counts) and sum(counts) == along * across:
            values = (np.arange(len(counts)) % 2).astype(np.uint8)
            return values.repeat(counts).reshape(across, along)
    elif isinstance(counts, str) and _COMPRESSED_COUNTS.fullmatch(counts):
        with contextlib.suppress(ValueError):
            mask = coco_mask.decode({"size": [along, across], "counts": counts})
            # pycocotools refuses runs that are too long. Short ones leave pixels uninitialised.
            if coco_mask.encode(mask)["counts"].decode() == counts:
                return mask.T
    return None

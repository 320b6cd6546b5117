"""Drawing outlines and text on RGB images, with no display and no global state."""

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw

from .fonts import font_for

Colour = tuple[int, ...]

MAX_COORDINATE = 1e6
"""Farther corners overflow OpenCV's fixed-point drawing."""

_SUBPIXEL_BITS = 4
_BACKGROUND = (24, 24, 24)


class Outline(NamedTuple):
    """One object: ``[4, 2]`` corners in pixels, an RGB colour, and a tag that may be ''.

    If it is ``headed``, an arrow points to the side from the first corner to the second.
    """

    corners: np.ndarray
    colour: Colour
    tag: str
    headed: bool = False


def class_colour(label: int) -> Colour:
    """Return a bright RGB colour. Golden-ratio steps keep the hues of any few classes apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.3 + 0.618034 * label) % 1, 0.75, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_outlines(
    canvas: np.ndarray, outlines: Sequence[Outline], line_width: int, font_size: int
) -> None:
    """Draw the outlines in place on a contiguous uint8 ``[H, W, 3]`` image, the first on top.

    A tag that would cover an earlier one is left out, so that crowds stay readable. So is an
    outline with a corner that is not finite, or is beyond ``MAX_COORDINATE``.
    """
    # A diverged model's NaN fails this comparison too.
    outlines = [one for one in outlines if np.abs(one.corners).max() < MAX_COORDINATE]
    for corners, colour, _, headed in reversed(outlines):
        shapes = [corners, _arrow(corners)] if headed else [corners]
        points = [((one - 0.5) * 2**_SUBPIXEL_BITS).round().astype(np.int32) for one in shapes]
        # A dark border keeps the line visible on any background.
        for line_colour, width in ((_BACKGROUND, line_width + 1), (colour, line_width)):
            cv2.polylines(canvas, points, True, line_colour, width, cv2.LINE_AA, _SUBPIXEL_BITS)

    size = canvas.shape[1::-1]
    covered = np.zeros(canvas.shape[:2], bool)
    for corners, colour, tag, _ in outlines:
        on_image = (corners.max(axis=0) > 0).all() and (corners.min(axis=0) < size).all()
        if not tag or not on_image:
            continue
        font = font_for(tag, font_size)
        width, height = round(font.getlength(tag)) + 4, font_size + 3
        # The middle of the highest side belongs to this box alone; a corner may touch a neighbour.
        middles = (corners + np.roll(corners, 1, axis=0)) / 2
        x, y = middles[middles[:, 1].argmin()] - (width / 2, height)
        left = max(min(round(x), size[0] - width), 0)
        top = max(min(round(y), size[1] - height), 0)
        place = covered[top : top + height, left : left + width]
        if not place.any():
            place[:] = True
            label = Image.new("RGB", place.shape[::-1], _BACKGROUND)
            ImageDraw.Draw(label).text((2, height / 2), tag, fill=colour, font=font, anchor="lm")
            canvas[top : top + height, left : left + width] = label


def _arrow(corners: np.ndarray) -> np.ndarray:
    """Return a closed line from the centre to the front, which goes out to each barb and back."""
    centre, tip = corners.mean(axis=0), corners[:2].mean(axis=0)
    back, length = centre - tip, np.linalg.norm(centre - tip)
    # The barbs stay inside a thin box, and are still seen on a small one.
    barb = min(max(np.linalg.norm(corners[0] - corners[1]) / 3, 3), length / 2)
    x, y = back * barb / max(length, 1e-6)
    return tip + np.array([back, (0, 0), (x - y, y + x), (0, 0), (x + y, y - x), (0, 0)])


def draw_caption(words: Sequence[tuple[str, Colour]], width: int, font_size: int) -> np.ndarray:
    """Return a uint8 strip ``[h, width, 3]`` of coloured words, on as many lines as needed."""
    line_height = round(1.6 * font_size)
    places: list[tuple[float, float]] = []
    x, line = font_size / 2, 0
    for text, _ in words:
        length = font_for(text, font_size).getlength(text)
        if places and x + length > width:
            x, line = font_size / 2, line + 1
        places.append((x, (line + 0.5) * line_height))
        x += length + font_size
    strip = Image.new("RGB", (width, (line + 1) * line_height), _BACKGROUND)
    draw = ImageDraw.Draw(strip)
    for place, (text, colour) in zip(places, words, strict=True):
        draw.text(place, text, fill=colour, font=font_for(text, font_size), anchor="lm")
    return np.array(strip)

"""Drawing outlines and text on RGB images, with no display and no global state."""

import colorsys
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, ...]

_SUBPIXEL_BITS = 4
_PAPER = (24, 24, 24)


class Outline(NamedTuple):
    """One object: ``[4, 2]`` finite corners in pixels, an RGB colour, and a tag that may be ''."""

    corners: np.ndarray
    colour: Colour
    tag: str


def class_colour(label: int) -> Colour:
    """Return a bright RGB colour. Golden-ratio steps keep the hues of any few classes apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.3 + 0.618034 * label) % 1, 0.75, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    # Matplotlib, which MMEngine requires, ships this font; a server may have no other.
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)


def draw_outlines(
    image: np.ndarray, outlines: Sequence[Outline], line_width: int, font_size: int
) -> np.ndarray:
    """Return a copy of the uint8 ``[H, W, 3]`` image with the outlines, the first ones on top.

    A tag that would cover an earlier one is left out, so that crowds stay readable.
    """
    canvas = np.array(image, order="C")
    for corners, colour, _ in reversed(outlines):
        points = [((corners - 0.5) * 2**_SUBPIXEL_BITS).round().astype(np.int32)]
        # The dark edge shows the line on any ground.
        for ink, width in ((_PAPER, line_width + 1), (colour, line_width)):
            cv2.polylines(canvas, points, True, ink, width, cv2.LINE_AA, _SUBPIXEL_BITS)

    picture = Image.fromarray(canvas)
    pen, font = ImageDraw.Draw(picture), _font(font_size)
    covered = np.zeros(canvas.shape[:2], bool)
    for corners, colour, tag in outlines:
        on_image = (corners.max(axis=0) > 0).all() and (corners.min(axis=0) < picture.size).all()
        if not tag or not on_image:
            continue
        width, height = round(font.getlength(tag)) + 4, font_size + 3
        # The middle of the highest side belongs to this box alone; a corner may touch a neighbour.
        middles = (corners + np.roll(corners, 1, axis=0)) / 2
        x, y = middles[middles[:, 1].argmin()] - (width / 2, height)
        left = max(min(round(x), picture.width - width), 0)
        top = max(min(round(y), picture.height - height), 0)
        place = covered[top : top + height, left : left + width]
        if not place.any():
            place[:] = True
            pen.rectangle((left, top, left + width - 1, top + height - 1), fill=_PAPER)
            pen.text((left + 2, top + height / 2), tag, fill=colour, font=font, anchor="lm")
    return np.array(picture)


def draw_caption(words: Sequence[tuple[str, Colour]], width: int, font_size: int) -> np.ndarray:
    """Return a uint8 strip ``[h, width, 3]`` of coloured words, on as many lines as needed."""
    font, line_height = _font(font_size), round(1.6 * font_size)
    places: list[tuple[float, float]] = []
    x, line = font_size / 2, 0
    for text, _ in words:
        if places and x + font.getlength(text) > width:
            x, line = font_size / 2, line + 1
        places.append((x, (line + 0.5) * line_height))
        x += font.getlength(text) + font_size
    strip = Image.new("RGB", (width, (line + 1) * line_height), _PAPER)
    pen = ImageDraw.Draw(strip)
    for place, (text, colour) in zip(places, words, strict=True):
        pen.text(place, text, fill=colour, font=font, anchor="lm")
    return np.array(strip)

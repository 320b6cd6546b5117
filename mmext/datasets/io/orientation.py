"""TIFF's and EXIF's orientation: between an image as it is stored, and upright."""

from typing import NamedTuple

import cv2
import numpy as np

from .source import Window

ORIENTATION_TAG = 274


class Orientation(NamedTuple):
    """The stored image is transposed, then flipped in x and in y, and so gets its upright size."""

    transposed: bool
    flip_x: bool
    flip_y: bool
    size: tuple[int, int]

    @classmethod
    def of(cls, tag: object, stored_size: tuple[int, int]) -> "Orientation":
        """Read the tag's value. Any but 2 to 8 leaves the image as it is."""
        transposed = tag in (5, 6, 7, 8)
        size = stored_size[::-1] if transposed else stored_size
        return cls(transposed, tag in (2, 3, 6, 7), tag in (3, 4, 7, 8), size)

    def stored_window(self, window: Window) -> Window:
        """Return where a window of the upright image is stored."""
        (left, top, right, bottom), (width, height) = window, self.size
        left, right = (width - right, width - left) if self.flip_x else (left, right)
        top, bottom = (height - bottom, height - top) if self.flip_y else (top, bottom)
        return (top, left, bottom, right) if self.transposed else (left, top, right, bottom)

    def matrix(self) -> np.ndarray:
        """Return the ``[3, 3]`` matrix from an upright ``(x, y, 1)`` to the stored one."""
        x = (-1, 0, self.size[0]) if self.flip_x else (1, 0, 0)
        y = (0, -1, self.size[1]) if self.flip_y else (0, 1, 0)
        return np.array([y, x, (0, 0, 1)] if self.transposed else [x, y, (0, 0, 1)])

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        """Turn stored ``[H, W, C]`` pixels into contiguous upright ones."""
        transposed, flip_x, flip_y, _ = self
        if pixels.shape[2] > 4:  # OpenCV is several times faster, but only with few channels.
            pixels = pixels.swapaxes(0, 1) if transposed else pixels
            return np.ascontiguousarray(pixels[:: -1 if flip_y else 1, :: -1 if flip_x else 1])
        if transposed:
            pixels = cv2.transpose(pixels)
        if flip_x or flip_y:
            pixels = cv2.flip(pixels, -1 if flip_x and flip_y else int(flip_x))
        return np.ascontiguousarray(np.atleast_3d(pixels))

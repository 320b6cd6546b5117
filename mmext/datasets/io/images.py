"""Reading a whole image file: its size from the header, and its pixels in 8 bits."""

from collections.abc import Sequence

import numpy as np

from mmext.utils.files import PathLike

from .raster import open_raster
from .source import MAX_IMAGE_PIXELS, check_size
from .stretch import ReadOptions, ValueRange

__all__ = ["MAX_IMAGE_PIXELS", "image_size", "read_image"]


def image_size(path: PathLike) -> tuple[int, int]:
    """Read an image's size from its header, without decoding it where the header suffices.

    Args:
        path: An image file.

    Returns:
        The ``(width, height)`` of what :func:`read_image` gives, so after any EXIF rotation.

    Raises:
        UserError: The file cannot be read, is no image, or is no TIFF and past the limits.
    """
    with open_raster(path) as raster:
        return raster.size


def read_image(
    path: PathLike,
    value_range: ValueRange = None,
    bands: Sequence[int] | None = None,
    percentiles: Sequence[float] | None = None,
) -> np.ndarray:
    """Read an image of any depth as 8-bit colour, rotated as its EXIF orientation says.

    Args:
        path: A TIFF, or a file that OpenCV decodes.
        value_range: The values of a deeper image that become 0 and 255, as in :class:`LoadImage`.
        bands: The bands to read, as in :class:`LoadImage`.
        percentiles: The part of each band's values to stretch, as in :class:`LoadImage`.

    Returns:
        uint8 BGR ``[H, W, 3]``, with a further channel for each band after the third.

    Raises:
        UserError: As :func:`image_size`, or the image is past the limits, lacks a band, is damaged
            or needs a ``value_range``.

    Example:
        >>> import cv2, numpy as np
        >>> cv2.imwrite("thermal.png", np.array([[0, 819, 4095]], np.uint16))
        True
        >>> read_image("thermal.png", value_range=(0, 4095)).tolist()
        [[[0, 0, 0], [51, 51, 51], [255, 255, 255]]]
    """
    with open_raster(path, ReadOptions.of(value_range, bands, percentiles)) as raster:
        check_size(path, *raster.size)
        return raster.read()

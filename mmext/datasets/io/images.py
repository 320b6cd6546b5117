"""Reading an image file: its size from the header, and its pixels as 8-bit BGR."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image, TiffImagePlugin

from mmext.utils import UserError

MAX_IMAGE_PIXELS = 2**30
"""The most pixels in one image, as in 32,768 x 32,768. It is also OpenCV's own limit."""
MAX_IMAGE_SIDE = 2**20

# IMREAD_COLOR fails on one-channel floating-point TIFF, and IMREAD_UNCHANGED skips EXIF rotation.
_AS_STORED = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
_HEADER_FORMATS = ("JPEG", "PNG", "BMP", "JPEG2000", "PPM", "WEBP", "AVIF", "GIF")
_WIDTH, _HEIGHT, _ORIENTATION = 256, 257, 274  # TIFF's and EXIF's tags
_QUARTER_TURNS = (5, 6, 7, 8)
_LARGE_PIXELS = 2**25
_STRIP_PIXELS = 2**21
_GIVE_RANGE = (
    "Give mmext.LoadImage a value_range: (low, high) or 'image'. In mmext split, use --value-range."
)

FilePath = str | os.PathLike[str]


def image_size(path: FilePath) -> tuple[int, int]:
    """Read an image's size from its header, without decoding it where the header suffices.

    Args:
        path: An image file.

    Returns:
        The ``(width, height)`` of what :func:`read_image` gives, so after any EXIF rotation.

    Raises:
        UserError: The file cannot be read, is no image, or is past the limits.
    """
    size, is_exact = _read_header(path)
    if size is None or not is_exact:
        height, width = _decode(path, size).shape[:2]
        return width, height
    return size


def read_image(path: FilePath, value_range: Sequence[float] | str | None = None) -> np.ndarray:
    """Read an image of any depth as 8-bit colour, rotated as its EXIF orientation says.

    Args:
        path: A file that OpenCV decodes.
        value_range: The values of a deeper image that become 0 and 255, as in :class:`LoadImage`.

    Returns:
        uint8 BGR ``[H, W, 3]``.

    Raises:
        UserError: As :func:`image_size`, or the pixels are damaged or need a ``value_range``.

    Example:
        >>> import cv2, numpy as np
        >>> cv2.imwrite("thermal.png", np.array([[0, 819, 4095]], np.uint16))
        True
        >>> read_image("thermal.png", value_range=(0, 4095)).tolist()
        [[[0, 0, 0], [51, 51, 51], [255, 255, 255]]]
    """
    image = _decode(path, _read_header(path)[0])
    if image.dtype != np.uint8:
        return _to_uint8(image, *_resolve_range(image, value_range, path))
    return cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) if image.ndim == 2 else image


def _read_header(path: FilePath) -> tuple[tuple[int, int] | None, bool]:
    """Return the size, or None if only decoding tells, and false if its sides may be swapped."""
    try:
        with open(path, "rb") as file:
            format, width, height, orientation = _parse_header(file)
    except OSError as error:
        raise _unreadable(path, error) from None
    if min(width, height) < 1:
        return None, False
    if is_transposed := orientation in _QUARTER_TURNS:
        width, height = height, width
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
        raise UserError(
            f"{path}: {width:,} x {height:,} pixels is past the limit of {MAX_IMAGE_PIXELS:,} "
            f"pixels, or {MAX_IMAGE_SIDE:,} on a side. Cut it into parts, as gdal_retile does."
        )
    # Whether OpenCV applies the orientation in other formats depends on its version.
    return (width, height), format in ("JPEG", "TIFF") or not is_transposed


def _parse_header(file: BinaryIO) -> tuple[str, int, int, object]:
    """Return the format, the stored width and height (0 if unknown), and the EXIF orientation.

    ``Image.open`` will not do: it refuses large images by a setting that is global to the process,
    and has no mode for many TIFF rasters that OpenCV reads. Hence the direct calls to its parsers.
    """
    start = file.read(16)
    file.seek(0)
    # The parsers raise errors of many types. OpenCV then decides whether the file is an image.
    with contextlib.suppress(Exception):
        if start[:4] in TiffImagePlugin.PREFIXES:
            is_big_tiff = start[2] == 43
            tags = TiffImagePlugin.ImageFileDirectory_v2(start if is_big_tiff else start[:8])
            file.seek(tags.next)
            tags.load(file)
            return "TIFF", int(tags[_WIDTH]), int(tags[_HEIGHT]), tags.get(_ORIENTATION)
        Image.init()
        for name in filter(Image.OPEN.__contains__, _HEADER_FORMATS):
            parse, accepts = Image.OPEN[name]
            if accepts and accepts(start) is True:
                image, exif = parse(file, ""), Image.Exif()
                exif.load(image.info.get("exif", b""))
                return name, image.width, image.height, exif.get(_ORIENTATION)
    return "", 0, 0, None


def _unreadable(path: FilePath, error: Exception) -> UserError:
    return UserError(f"{path}: cannot be read ({error}). Replace or remove it.")


def _decode(path: FilePath, size: tuple[int, int] | None) -> np.ndarray:
    try:
        image = _decode_without_copy(path) if size and size[0] * size[1] > _LARGE_PIXELS else None
        if image is None:
            # cv2.imread gives no reason for a failure, and on Windows takes only ASCII paths.
            data = np.fromfile(path, dtype=np.uint8)
            image = cv2.imdecode(data, _AS_STORED) if len(data) else None
    except (OSError, cv2.error) as error:
        raise _unreadable(path, error) from None
    if image is None:
        raise UserError(
            f"{path}: damaged, or not an image that OpenCV reads. Save it again as PNG, or "
            "remove it and its label file."
        )
    return image


def _decode_without_copy(path: FilePath) -> np.ndarray | None:
    """Decode straight into an array, or return None where this OpenCV or this file rules it out.

    ``imdecode`` holds the file and the image twice, as does ``imread`` without ``dst``.
    """
    name = os.fspath(path)
    if not (name.isascii() or (os.name != "nt" and name.isprintable())):
        return None
    with open(path, "rb") as file:
        is_jpeg = file.read(2) == b"\xff\xd8"
        file.seek(max(0, file.seek(0, os.SEEK_END) - 64))
        # imread fills the rest of a cut JPEG file with grey, where imdecode refuses it.
        if is_jpeg and b"\xff\xd9" not in file.read():
            return None
    try:
        return cv2.imread(name, dst=None, flags=_AS_STORED)
    except (TypeError, cv2.error):
        return None


def _strips(image: np.ndarray) -> Iterator[slice]:
    rows = max(1, _STRIP_PIXELS // image.shape[1])
    return (slice(top, top + rows) for top in range(0, len(image), rows))


def _resolve_range(
    image: np.ndarray, value_range: Sequence[float] | str | None, path: FilePath
) -> tuple[float, float]:
    """Return the values that become 0 and 255."""
    if isinstance(value_range, str):
        if value_range != "image":
            raise UserError(f"value_range must be (low, high) or 'image', got {value_range!r}.")
        ends = []
        for rows in _strips(image):
            # NaN is how floating-point rasters mark missing pixels.
            known = image[rows][np.isfinite(image[rows])]
            ends += [float(known.min()), float(known.max())] if known.size else []
        return min(ends, default=0.0), max(ends, default=0.0)
    if value_range is not None:
        return value_range[0], value_range[1]
    if image.dtype != np.uint16:
        raise UserError(f"{path}: {image.dtype} pixels have no fixed range. {_GIVE_RANGE}")
    if 0 < np.ptp(image) < 4096:
        # No path in the text, so that Python shows it once and not once per image.
        warnings.warn(
            f"A 16-bit image keeps under 17 grey levels in 8 bits. {_GIVE_RANGE}", stacklevel=1
        )
    return 0.0, 65535.0


def _to_uint8(image: np.ndarray, low: float, high: float) -> np.ndarray:
    """Scale strip by strip. To save memory, a colour image is overwritten and then shrunk."""
    shape = (*image.shape[:2], 3)
    count = shape[0] * shape[1] * 3
    in_place = image.nbytes >= count and image.flags.owndata and image.flags.c_contiguous
    buffer = image if in_place else np.empty(count, np.uint8)

    def result() -> np.ndarray:
        return buffer.reshape(-1).view(np.uint8)[:count].reshape(shape)

    for rows in _strips(image):
        scaled = (image[rows].astype(np.float32) - low) * (255 / (high - low) if high > low else 0)
        strip = np.nan_to_num(scaled, copy=False).clip(0, 255).round().astype(np.uint8)
        # A strip's bytes land at or before the place that it was read from.
        result()[rows] = cv2.cvtColor(strip, cv2.COLOR_GRAY2BGR) if strip.ndim == 2 else strip
    buffer.resize(-(-count // buffer.itemsize), refcheck=False)
    return result()

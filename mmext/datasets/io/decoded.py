"""Formats other than TIFF: Pillow reads the header, and OpenCV decodes the whole image."""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from mmext.utils import UserError
from mmext.utils.files import PathLike

from .orientation import ORIENTATION_TAG
from .source import Window, check_size, unreadable

# Raster turns the image, by the orientation that also gave its size. So the two always agree.
_COLOUR = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
_HEADER_FORMATS = ("JPEG", "PNG", "BMP", "JPEG2000", "PPM", "WEBP", "AVIF", "GIF")
_LARGE_PIXELS = 2**25
_PNG_TAIL = 2**17
# libjpeg's words for a stream that has lost its place. A few spare bytes are a habit of cameras.
_JPEG_DAMAGE = re.compile(
    r"premature end of data|bad \w+ code|instead of RST|\b([89]|\d\d+) extraneous .* 0xd[0-79]"
)


class DecodedSource:
    """A :class:`~mmext.datasets.io.source.Source` that is decoded when first asked for pixels.

    Args:
        path: The file's name.
        file: That file, open.
        with_alpha: Whether to keep an alpha channel, as band 4.

    Attributes:
        may_hold_place: Whether its format can hold georeferencing, as TIFF and JPEG 2000 can.
    """

    has_alpha = False

    def __init__(self, path: PathLike, file: BinaryIO, with_alpha: bool) -> None:
        self._path, self._flags = path, cv2.IMREAD_UNCHANGED if with_alpha else _COLOUR
        self._decoded: np.ndarray | None = None
        file.seek(0)
        self.may_hold_place = file.read(6).startswith((b"II", b"MM", b"\0\0\0\x0cjP"))
        self._stated_size, self.orientation = _parse_header(file)
        if self._stated_size:
            check_size(path, *self._stated_size)
        self.size = self._stated_size or (self._pixels.shape[1], self._pixels.shape[0])
        self.block_size = (self.size[0], 1)

    @property
    def count(self) -> int:
        return self._pixels.shape[2]

    @property
    def dtype(self) -> np.dtype:
        return self._pixels.dtype

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def colour_bands(self) -> tuple[int, ...]:
        return (1, 2, 3) if self.count >= 3 else (1,)

    def read(self, bands: Sequence[int], window: Window) -> np.ndarray:
        left, top, right, bottom = window
        part = self._pixels[top:bottom, left:right]
        stored = [3, 2, 1, 4][: self.count] if self.count >= 3 else [1, 2][: self.count]
        return part if list(bands) == stored else part[..., [stored.index(one) for one in bands]]

    def mask(self, bands: Sequence[int], window: Window, values: np.ndarray | None) -> None:
        return None

    def close(self) -> None:
        self._decoded = None

    @property
    def _pixels(self) -> np.ndarray:
        # Before Python 3.12, cached_property would let only one thread decode at a time.
        if self._decoded is None:
            self._decoded = self._decode()
        return self._decoded

    def _decode(self) -> np.ndarray:
        path, size = self._path, self._stated_size
        try:
            is_large = size and size[0] * size[1] > _LARGE_PIXELS
            image = _decode_without_copy(path, self._flags) if is_large else None
            if image is None:
                # cv2.imread gives no reason for a failure, and on Windows takes only ASCII paths.
                data = np.fromfile(path, dtype=np.uint8)
                image = cv2.imdecode(data, self._flags) if len(data) else None
        except (OSError, cv2.error) as error:
            raise unreadable(path, error) from None
        if image is None or size not in (None, image.shape[1::-1]):
            raise UserError(
                f"{path}: damaged, or not an image that OpenCV reads. Save it again as PNG, or "
                "remove it and its label file."
            )
        return np.atleast_3d(image)


class MemorySource(DecodedSource):
    """Pixels that were decoded elsewhere, to be read as their file would be.

    Args:
        pixels: Grey ``[H, W]``, or ``[H, W, C]`` as OpenCV decodes them: blue, green, red, alpha.
        orientation: The value of the file's orientation tag.
    """

    may_hold_place = False

    def __init__(self, pixels: np.ndarray, orientation: object = None) -> None:
        self._decoded, self.orientation = np.atleast_3d(pixels), orientation
        self.size = (pixels.shape[1], pixels.shape[0])
        self.block_size = (self.size[0], 1)


def check_jpeg(path: PathLike) -> int:
    """Raise :class:`UserError` for a JPEG with damage in its pixels, which OpenCV would paint over.

    Returns:
        The number of bands of a JPEG that decodes without any remark, and otherwise 0.
    """
    try:
        with open(path, "rb") as file:
            if file.peek(2)[:2] != b"\xff\xd8":
                return 0
            data = file.read()
        import simplejpeg

        # The smallest size, in grey: all of the stream is parsed for it, and little else is done.
        simplejpeg.decode_jpeg(data, "gray", min_height=1, min_width=1, strict=True)
    except OSError as error:
        raise unreadable(path, error) from None
    except ValueError as error:
        is_padded = "extraneous" in str(error) and bytes(8) + b"\xff\xd9" in data
        if _JPEG_DAMAGE.search(str(error)) and not is_padded:
            raise UserError(
                f"{path}: damaged, so a part of it would be read wrongly ({error}). Replace it, or "
                "remove it and its label file."
            ) from None
        return 0
    return 1 if simplejpeg.decode_jpeg_header(data)[2] == "Gray" else 3


def _parse_header(file: BinaryIO) -> tuple[tuple[int, int] | None, object]:
    """Return the stored width and height, or None if only decoding tells, and the orientation.

    ``Image.open`` will not do: it refuses large images by a setting that is global to the process.
    """
    file.seek(0)
    start, size, orientation = file.read(16), None, None
    file.seek(0)
    Image.init()
    # The parsers raise errors of many types. OpenCV then decides whether the file is an image.
    with contextlib.suppress(Exception):
        for name in filter(Image.OPEN.__contains__, _HEADER_FORMATS):
            parse, accepts = Image.OPEN[name]
            if accepts and accepts(start) is True:
                image, exif = parse(file, ""), Image.Exif()
                size = image.size
                exif.load(image.info.get("exif") or (_png_exif(file) if name == "PNG" else b""))
                orientation = exif.get(ORIENTATION_TAG)
                break
    return size, orientation


def _png_exif(file: BinaryIO) -> bytes:
    """Return the eXIf chunk. It may follow the pixels, which Pillow would decode to reach it."""
    # A look at the end spares most files the walk over all their chunks.
    file.seek(max(file.seek(0, os.SEEK_END) - _PNG_TAIL, 0))
    if b"eXIf" not in file.read():
        return b""
    file.seek(8)
    chunks = PngImagePlugin.ChunkStream(file)
    while True:
        name, _, length = chunks.read()
        if name in (b"eXIf", b"IEND"):
            return file.read(length)
        file.seek(length + 4, os.SEEK_CUR)


def _decode_without_copy(path: PathLike, flags: int) -> np.ndarray | None:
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
        return cv2.imread(name, dst=None, flags=flags)
    except (TypeError, cv2.error):
        return None

"""Reading an image tile by tile, without holding all of a TIFF or decoding it again and again."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import cv2
import numpy as np

from mmext.utils import UserError
from mmext.utils.files import PathLike

from .decoded import DecodedSource
from .raster import Raster, open_raster
from .source import CHUNK_PIXELS, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE, Window
from .stretch import ReadOptions

# A picture is shrunk from rows of about this many bytes, which GDAL's cache must hold.
_PICTURE_ROWS_BYTES = 2**26


class UnreadableImage(UserError):
    """One image is at fault, so a command can go on with the next."""


@contextmanager
def reading_image() -> Iterator[None]:
    """Mark a ``UserError`` from this block as the image's."""
    try:
        yield
    except UserError as error:
        raise UnreadableImage(str(error)) from error.__cause__


@contextmanager
def open_for_tiles(path: PathLike, options: ReadOptions) -> Iterator[Raster]:
    """As :func:`open_raster`, but raise :class:`UnreadableImage`, also for too long a side."""
    with ExitStack() as stack:
        with reading_image():
            raster = stack.enter_context(open_raster(path, options))
        if max(raster.size) > MAX_IMAGE_SIDE:
            raise UnreadableImage(
                f"{path}: a side of {max(raster.size):,} pixels is past the limit of "
                f"{MAX_IMAGE_SIDE:,}. Cut it into parts, as gdal_retile does."
            )
        yield raster


class TileReader:
    """The tiles of an open raster or of an array. Ask for them row by row, from the top.

    Its methods raise :class:`UnreadableImage`.

    Attributes:
        size: The image's ``(width, height)``.
        empty_tiles: How many of the tiles that were asked for had no data.
    """

    def __init__(self, image: Raster | np.ndarray) -> None:
        self._image, self._rows, self.empty_tiles = image, None, 0
        if isinstance(image, np.ndarray):
            self.size = (image.shape[1], image.shape[0])
            return
        self.size, source = image.size, image.source
        if source.block_size[0] >= source.size[0] and not isinstance(source, DecodedSource):
            self._rows = _Rows(image)

    def tile(self, tile: Sequence[int] | np.ndarray) -> np.ndarray | None:
        """Return the image's part in ``(left, top, right, bottom)``; None if it has no data."""
        left, top, right, bottom = window = tuple(np.minimum(tile, self.size * 2).tolist())
        if isinstance(self._image, np.ndarray):
            return self._image[top:bottom, left:right]
        with reading_image():
            if self._rows:
                pixels = self._rows.read(window)
            else:
                pixels = self._image.read(window) if self._image.valid(window).any() else None
        self.empty_tiles += pixels is None
        return pixels

    def whole(self) -> np.ndarray:
        """Return all of the image."""
        if isinstance(self._image, np.ndarray):
            return self._image
        if math.prod(self.size) > MAX_IMAGE_PIXELS:
            raise UnreadableImage(
                f"{self._image.path}: {self.size[0]:,} x {self.size[1]:,} pixels is past the limit "
                f"of {MAX_IMAGE_PIXELS:,} for an image that is not cut. Give --scale, not --whole."
            )
        with reading_image():
            return self._image.read()

    def shrunk(self, size: tuple[int, int]) -> np.ndarray:
        """Return the image at a smaller ``(width, height)``, with three channels at most."""
        if isinstance(self._image, np.ndarray):
            return cv2.resize(
                np.atleast_3d(self._image)[..., :3], size, interpolation=cv2.INTER_AREA
            )
        self._rows = self._rows and _Rows(self._image)  # Free its memory.
        (width, height), source = self.size, self._image.source
        picture = np.empty((size[1], size[0], 3), np.uint8)
        with reading_image():
            stored = width * height * source.count * source.dtype.itemsize
            cuts = np.unique(np.linspace(0, size[1], 2 + stored // _PICTURE_ROWS_BYTES, dtype=int))
            for first, last in itertools.pairwise(cuts.tolist()):
                top, bottom = (round(row * height / size[1]) for row in (first, last))
                rows = self._image.read((0, top, width, bottom), (size[0], last - first))
                picture[first:last] = rows[..., :3]
        return picture

    def summary(self, tiles: int) -> str:
        """Return the size, and the number of ``tiles`` that were asked for, for a log."""
        empty = f" ({self.empty_tiles} without data)" if self.empty_tiles else ""
        return f"{self.size[0]} x {self.size[1]}, {tiles} tile(s){empty}"


class _Rows:
    """The rows of a striped TIFF that the last tile lay in, in 8 bits.

    A strip is decoded across the whole image, however little of it a tile needs. GDAL's cache holds
    all bands at their full depth, and is of no use once a row of tiles is too much for it.
    """

    def __init__(self, raster: Raster) -> None:
        self._raster = raster
        self._chunks: list[tuple[int, np.ndarray, np.ndarray]] = []

    def read(self, window: Window) -> np.ndarray | None:
        left, top, right, bottom = window
        width, height = self._raster.size
        step = max(CHUNK_PIXELS // width, 1)
        held = {chunk[0]: chunk for chunk in self._chunks if top - step < chunk[0] < bottom}
        self._chunks = []
        for first in range(top - top % step, bottom, step):
            rows = (0, first, width, min(first + step, height))
            chunk = held.get(first) or (first, self._raster.read(rows), self._raster.valid(rows))
            self._chunks.append(chunk)
        parts = [
            (pixels[place], valid[place])
            for first, pixels, valid in self._chunks
            for place in [np.s_[max(top - first, 0) : bottom - first, left:right]]
        ]
        has_data = any(valid.any() for _, valid in parts)
        return np.concatenate([pixels for pixels, _ in parts]) if has_data else None

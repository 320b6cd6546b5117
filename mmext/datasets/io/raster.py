"""Any image file, read by window as 8-bit pixels, with its no-data and its place on the map.

::

    with open_raster(path, ReadOptions.of("image", bands=(4, 1, 2))) as raster:
        for window in tiles_of(raster.size):
            if raster.valid(window).any():
                tile = raster.read(window)

``image_files.write_image`` writes what ``read`` gives, with any number of bands.

A TIFF stays on disk, and may have any size. Another format is decoded whole, when pixels are first
asked for. Sizes and windows are those of the upright image, after its EXIF or TIFF orientation.
Threads may share a raster. A forked process opens its own.
"""

import contextlib
import itertools
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from mmext.utils import UserError
from mmext.utils.files import PathLike

from .decoded import DecodedSource
from .folders import map_sidecars
from .orientation import Orientation
from .source import Source, Window, chunks, unreadable
from .stretch import (
    BandValues,
    Range,
    ReadOptions,
    joint_range,
    measure_bands,
    swap_red_and_blue,
    to_uint8,
)
from .tiff_tags import read_tags

if TYPE_CHECKING:
    from affine import Affine
    from rasterio.crs import CRS

_RESIZE_SIDE = 4096
_SAMPLE_PIXELS = 2**20
_GIVE_RANGE = (
    "Give mmext.LoadImage a value_range: (low, high) or 'image'. In mmext split, use --value-range."
)


@contextlib.contextmanager
def open_raster(path: PathLike, options: ReadOptions | None = None) -> Iterator["Raster"]:
    """Open an image. Only its header is read.

    Args:
        path: A local file. Its first bytes tell its format, not its name.
        options: The bands and the stretch. A config's are its ``LoadImage``'s ``options``.

    Yields:
        The :class:`Raster`, which is of use until the block ends.

    Raises:
        UserError: The file cannot be read, is no image, or is no TIFF and past the limit on pixels.
    """
    options = options or ReadOptions()
    source: Source
    try:
        with open(path, "rb") as file:
            tags = read_tags(file)
            if tags is not None and not tags.is_flipped_by_block:
                from .tiff import TiffSource  # Those without TIFF need not wait for GDAL to load.

                source = TiffSource(path, tags)
            else:
                source = DecodedSource(path, file, with_alpha=max(options.bands or [1]) > 3)
    except OSError as error:
        raise unreadable(path, error) from None
    with contextlib.closing(source):
        yield Raster(path, source, options)


class Raster:
    """An open image. A window is ``(left, top, right, bottom)``, and must lie inside it.

    Whatever needs pixels raises :class:`UserError` if they are damaged, if a chosen band is
    missing, or if their type needs a ``value_range``.

    Attributes:
        path: The file.
        size: Its ``(width, height)``.
        channels: How many :meth:`read` gives: 3, or the number of chosen bands if that is more.
        source: The stored pixels, with their ``count`` of bands, ``dtype`` and ``bits``.
    """

    def __init__(self, path: PathLike, source: Source, options: ReadOptions) -> None:
        self.path, self.source, self.channels = path, source, options.channels
        self._options, self._lock = options, threading.RLock()
        self._orientation = Orientation.of(source.orientation, source.size)
        self.size = self._orientation.size
        self._last: tuple[Window, np.ndarray, np.ndarray | None] | None = None

    def read(
        self, window: Window | None = None, out_size: Sequence[int] | None = None
    ) -> np.ndarray:
        """Return stretched pixels, which are the same whatever window they are read through.

        Args:
            window: The part to read. None is the whole image.
            out_size: A ``(width, height)`` to resize to. The window is then read in pieces, so
                a small picture of a huge TIFF takes little memory, though it takes a whole pass.

        Returns:
            Contiguous uint8 ``[H, W, channels]``: blue, green, red, then any further bands. In an
            image of over 8 bits, no-data is 0. The whole of a PNG or JPEG is not copied, so what
            is drawn on it shows in later reads.
        """
        return self._resized(self._read, window, out_size, self.channels)

    def valid(
        self, window: Window | None = None, out_size: Sequence[int] | None = None
    ) -> np.ndarray:
        """Return where any chosen band has data, by no-data value, NaN, mask or true alpha band.

        A file that has none of these is not read for it.

        Args:
            window: As in :meth:`read`.
            out_size: As in :meth:`read`.

        Returns:
            bool ``[H, W]``.
        """
        return self._resized(self._valid, window, out_size, 1)[..., 0] > 0

    @cached_property
    def bands(self) -> tuple[int, ...]:
        """The bands read, counted from 1: red, green, blue and the rest, or one for grey."""
        bands, count = self._options.bands or self.source.colour_bands, self.source.count
        if max(bands) > count:
            raise UserError(
                f"{self.path}: has no band {max(bands)}, only {count} in all, and bands is "
                f"{bands}. Choose other bands, or leave this image out."
            )
        return bands

    @cached_property
    def ranges(self) -> list[Range] | None:
        """For each of :attr:`bands`, the values that become 0 and 255. None for 8-bit pixels.

        Where they come from the image, it takes one pass over it, the first time.
        """
        wanted, source, count = self._options.value_range, self.source, len(self.bands)
        if source.dtype == np.uint8:
            return None if source.bits == 8 else [(0, 2**source.bits - 1)] * count
        if wanted == "image":
            if shares := self._options.percentiles:
                found = self.measure(0 if shares == (0, 100) else _SAMPLE_PIXELS)
                return [band.stretch(shares) if band else (0, 0) for band in found]
            return [joint_range(self.measure())] * count
        if wanted is not None:
            return list(wanted[:count]) if isinstance(wanted[0], tuple) else [wanted] * count
        if source.dtype != np.uint16:
            raise UserError(
                f"{self.path}: {source.dtype} pixels have no fixed range. {_GIVE_RANGE}"
            )
        self._warn_if_flat()
        return [(0, 2**source.bits - 1)] * count

    def measure(self, sample: int = 0) -> list[BandValues | None]:
        """Return the ends of each of :attr:`bands`, and up to about ``sample`` of its values.

        No-data is left out, and a band with nothing else gives None.
        """
        parts = map(self._stored, chunks(self.source, (0, 0, *self.source.size)))
        with self._lock:
            return swap_red_and_blue(measure_bands(parts, sample / math.prod(self.size)))

    @property
    def transform(self) -> "Affine | None":
        """From ``(x, y)`` in pixels, with ``(0, 0)`` the outer corner of the first, to the map.

        It comes from the file, a world file or ``.aux.xml``. None if the image is not on a map,
        or only by control points or RPCs.
        """
        transform = self._georeferencing[0]
        if transform is None:
            return None
        to_stored = self._orientation.matrix()
        return type(transform)(
            *(np.reshape(tuple(transform), (3, 3)) @ to_stored).ravel()[:6].tolist()
        )

    @property
    def crs(self) -> "CRS | None":
        """The coordinate system of :attr:`transform`. None if unknown, as with a world file."""
        return self._georeferencing[1]

    @cached_property
    def _georeferencing(self) -> "tuple[Affine | None, CRS | None]":
        path = Path(self.path)
        if isinstance(self.source, DecodedSource) and not (
            self.source.may_hold_place or any(map(os.path.exists, map_sidecars(path)))
        ):
            return None, None  # Ordinary PNG and JPEG files need no GDAL.
        from .gdal import read_georeferencing

        return read_georeferencing(path)

    def _warn_if_flat(self) -> None:
        """Warn of values that fill a sixteenth of their range or less."""
        low, high = math.inf, -math.inf
        for window in chunks(self.source, (0, 0, *self.source.size)):
            values, valid = self._stored(window)
            known = values if valid is None else values[np.broadcast_to(valid, values.shape)]
            if known.size:
                low, high = min(low, int(known.min())), max(high, int(known.max()))
            if high - low >= 2**self.source.bits / 16:
                return
        if high > low:
            # No path in the text, so that Python shows it once and not once per image.
            message = f"A 16-bit image keeps under 17 grey levels in 8 bits. {_GIVE_RANGE}"
            warnings.warn(message, stacklevel=1)

    def _stored(self, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        """Return a stored window's values in the channels' order, and where they are data."""
        # A small image is read for its range and then for its pixels, and a tile for its mask.
        if self._last is None or self._last[0] != window:
            bands = swap_red_and_blue(self.bands)
            values = self.source.read(bands, window)
            valid = self.source.mask(bands, window, values)
            if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
                valid = finite if valid is None else finite & valid
            self._last = window, values, valid
        return self._last[1:]

    def _read(self, window: Window) -> np.ndarray:
        left, top, right, bottom = window
        if self.ranges is None:
            pixels = self.source.read(swap_red_and_blue(self.bands), window)
            if pixels.base is not None and window != (0, 0, *self.source.size):
                pixels = pixels.copy()
        else:
            pixels = np.empty((bottom - top, right - left, len(self.bands)), np.uint8)
            for part in chunks(self.source, window):
                values, valid = self._stored(part)
                stretched = to_uint8(values, swap_red_and_blue(self.ranges))
                if valid is not None:
                    stretched[~_in_any_band(valid)] = 0
                pixels[part[1] - top : part[3] - top, part[0] - left : part[2] - left] = stretched
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR) if pixels.shape[2] == 1 else pixels

    def _valid(self, window: Window) -> np.ndarray:
        if self.source.dtype.kind == "f":
            valid = self._stored(window)[1]
        else:
            valid = self.source.mask(self.bands, window, None)
        if valid is None:
            return np.full((window[3] - window[1], window[2] - window[0], 1), 255, np.uint8)
        return _in_any_band(valid)[..., None] * np.uint8(255)

    def _upright(self, read: Callable[[Window], np.ndarray], window: Window) -> np.ndarray:
        with self._lock:
            return self._orientation.upright(read(self._orientation.stored_window(window)))

    def _resized(
        self,
        read: Callable[[Window], np.ndarray],
        window: Window | None,
        out_size: Sequence[int] | None,
        channels: int,
    ) -> np.ndarray:
        left, top, right, bottom = map(int, (0, 0, *self.size) if window is None else window)
        if not (0 <= left < right <= self.size[0] and 0 <= top < bottom <= self.size[1]):
            raise ValueError(f"{self.path}: the window {window} is not inside {self.size}.")
        if out_size is None or tuple(out_size) == (right - left, bottom - top):
            return self._upright(read, (left, top, right, bottom))
        resized: np.ndarray = np.empty((out_size[1], out_size[0], channels), np.uint8)
        for rows, y0, y1 in _pieces(top, bottom, out_size[1]):
            for columns, x0, x1 in _pieces(left, right, out_size[0]):
                piece, target = self._upright(read, (x0, y0, x1, y1)), resized[rows, columns]
                method = cv2.INTER_AREA if target.size < piece.size else cv2.INTER_LINEAR
                for first in range(0, channels, 4):  # OpenCV averages four channels at most.
                    some = slice(first, first + 4)
                    part = cv2.resize(piece[..., some], target.shape[1::-1], interpolation=method)
                    target[..., some] = np.atleast_3d(part)
        return resized


def _pieces(start: int, stop: int, length: int) -> Iterator[tuple[slice, int, int]]:
    """Cut a side that is resized to ``length``: each piece's place in the result, and its ends."""
    count = min(math.ceil((stop - start) / _RESIZE_SIDE), length)
    cuts = [index * length // count for index in range(count + 1)]
    for low, high in itertools.pairwise(cuts):
        first, last = (start + round(cut * (stop - start) / length) for cut in (low, high))
        yield slice(low, high), first, last


def _in_any_band(valid: np.ndarray) -> np.ndarray:
    # Far faster than any() over a short last axis.
    return np.logical_or.reduce(np.ascontiguousarray(valid.transpose(2, 0, 1)))

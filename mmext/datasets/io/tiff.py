"""TIFF, read by window through rasterio."""

import contextlib
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from rasterio.enums import ColorInterp, MaskFlags

from mmext.utils.files import PathLike

from .gdal import gdal_calls, open_dataset
from .source import Window, chunks
from .tiff_tags import TiffTags

_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)


class TiffSource:
    """A :class:`~mmext.datasets.io.source.Source` for the first image of a TIFF file.

    Args:
        path: The file's name.
        tags: Its tags.
    """

    def __init__(self, path: PathLike, tags: TiffTags) -> None:
        self._path, self._open = path, contextlib.ExitStack()
        self.orientation, self._is_raw_rgb = tags.orientation, tags.is_raw_rgb
        with gdal_calls(path, GTIFF_DIRECT_IO=self._is_raw_rgb):
            # Reading the coordinate system would take longer than reading a small tile.
            dataset = self._open.enter_context(open_dataset(path, GEOREF_SOURCES="NONE"))
            self._dataset = dataset
            self.size = (dataset.width, dataset.height)
            self.block_size = dataset.block_shapes[0][::-1]
            self._roles = roles = dataset.colorinterp
            # Complex values, as in radar images, are read as their magnitude.
            stored = dataset.dtypes[0].replace("complex_int16", "complex64")
            self.dtype = self._stored = np.empty(0, stored).real.dtype
            self.count = dataset.count
            self.bits = int(
                dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8 * self.dtype.itemsize)
            )
            self._is_inverted = "MINISWHITE" in dataset.tags(ns="IMAGE_STRUCTURE")
            self._palette: np.ndarray | None = None
            if roles[0] == ColorInterp.palette and not self._is_inverted:
                colours = [colour[:3] for colour in dataset.colormap(1).values()]
                self._palette = np.array(colours, np.uint8)
                self.dtype, self.count, self.bits = self._palette.dtype, 3, 8
        if all(role in roles for role in _RGB):
            self.colour_bands = tuple(roles.index(role) + 1 for role in _RGB)
        else:
            is_colour = self.count >= 3 and ColorInterp.alpha not in roles[2:3]
            self.colour_bands = (1, 2, 3) if is_colour else (1,)

    def read(self, bands: Sequence[int], window: Window) -> np.ndarray:
        if self._palette is not None:
            colours = self._palette[:, [band - 1 for band in bands]]
            return colours.take(self._read_stored([1], window)[..., 0], axis=0, mode="clip")
        values = self._read_stored(bands, window)
        if self._is_inverted and self.dtype.kind == "u":
            return np.subtract(2**self.bits - 1, values, out=values)
        return values

    def mask(
        self, bands: Sequence[int], window: Window, values: np.ndarray | None
    ) -> np.ndarray | None:
        found = None
        if self._nodata is not None:
            if self._palette is not None:
                values = self._read_stored([1], window)
            elif values is None or self._is_inverted:
                values = self._read_stored(bands, window)
            found = values != self._nodata
        if self._mask_reader is not None:
            with gdal_calls(self._path):
                stated = self._mask_reader(1, window=_rows_and_columns(window))[..., None] > 0
        elif (self._palette is not None or self.count not in bands) and self.has_alpha:
            stated = self._read_stored([self._dataset.count], window) > 0
        else:
            return found
        return stated if found is None else found & stated

    def close(self) -> None:
        self._open.close()

    def _read_stored(self, bands: Sequence[int], window: Window) -> np.ndarray:
        left, top, right, bottom = window
        values = np.empty((bottom - top, right - left, len(bands)), self._stored)
        with gdal_calls(self._path):
            # GDAL interleaves slowly, unless it can copy the file's bytes as they are.
            if self._is_raw_rgb and self._stored == np.uint8 and list(bands) == [3, 2, 1]:
                self._dataset.read(out=values.transpose(2, 0, 1), window=_rows_and_columns(window))
                return cv2.cvtColor(values, cv2.COLOR_RGB2BGR, dst=values)
            for x0, y0, x1, y1 in chunks(self, window):
                planes = self._dataset.read(list(bands), window=((y0, y1), (x0, x1)))
                part = values[y0 - top : y1 - top, x0 - left : x1 - left]
                if 1 < len(bands) <= 4 and planes.dtype in (np.uint8, np.uint16, np.float32):
                    cv2.merge(list(planes), dst=part)
                else:
                    part[:] = (np.abs(planes) if planes.dtype.kind == "c" else planes).transpose(
                        1, 2, 0
                    )
        return values

    @cached_property
    def _nodata(self) -> Any:
        value = self._dataset.nodata
        if os.path.exists(f"{self._path}.aux.xml"):
            with gdal_calls(self._path, sidecars=True), open_dataset(self._path) as described:
                value = described.nodata
        if value is None or not np.isfinite(value):  # Raster leaves out NaN in any case.
            return None
        with np.errstate(over="ignore"):
            return self._stored.type(value) if self._stored.kind == "f" else value

    @cached_property
    def _mask_reader(self) -> Any:
        """The function that reads a mask in the file or in ``.msk`` beside it, if there is one."""
        with gdal_calls(self._path):
            if self._dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]:
                return self._dataset.read_masks
        if os.path.isfile(beside := f"{self._path}.msk"):
            with gdal_calls(beside):
                mask = self._open.enter_context(open_dataset(beside))
            return mask.read if mask.shape == self._dataset.shape else None
        return None

    @cached_property
    def has_alpha(self) -> bool:
        """Whether the last band says where there is data.

        GDAL tags any fourth 8-bit band as alpha, near infrared too. A true alpha band is mostly
        opaque where it is not empty, which the first part that is not empty shows.
        """
        if self._roles[-1] == ColorInterp.alpha:
            for window in chunks(self, (0, 0, *self.size)):
                alpha = self._read_stored([self._dataset.count], window)
                if shown := np.count_nonzero(alpha):
                    opaque = (alpha == 255) | (alpha == 2**self.bits - 1)
                    return bool(2 * np.count_nonzero(opaque) > shown)
        return False


def _rows_and_columns(window: Window) -> tuple[tuple[int, int], tuple[int, int]]:
    left, top, right, bottom = window
    return (top, bottom), (left, right)

"""Opening a user's file with rasterio: only that local file, quietly, and with a bounded cache."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from affine import Affine
from rasterio.crs import CRS
from rasterio.enums import ColorInterp
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader, DatasetWriter
from rasterio.session import DummySession

from mmext.utils import UserError
from mmext.utils.files import PathLike

from .folders import map_sidecars

# A row of 1,024-pixel tiles across 80,000 pixels of 8-bit colour. GDAL's own limit is 5% of memory.
_CACHE_BYTES = 2**28
# By the file's first bytes. Left to itself, GDAL would also take a VRT, which can name any URL.
_DRIVERS = {
    b"II": "GTiff",
    b"MM": "GTiff",
    b"\xff\xd8": "JPEG",
    b"\x89PNG": "PNG",
    b"BM": "BMP",
    b"GIF8": "GIF",
    b"RIFF": "WEBP",
    b"\0\0\0\x0cjP": "JP2OpenJPEG",
    b"P5": "PNM",
    b"P6": "PNM",
}


class _NeedsNoMap:
    """Spares an ordinary image rasterio's warning that it is not georeferenced.

    ``catch_warnings`` is not safe among threads, and each use shows all other warnings anew.
    """

    def _has_gcps_or_rpcs(self) -> bool:
        return True


class _Reader(_NeedsNoMap, DatasetReader):
    pass


class _Writer(_NeedsNoMap, DatasetWriter):
    pass


@contextlib.contextmanager
def gdal_calls(path: PathLike, sidecars: bool = False, **options: object) -> Iterator[None]:
    """Hold GDAL's settings for the calls in this block, and turn their failure into a message.

    Args:
        path: The file that a message names.
        sidecars: Whether GDAL sees the files beside it. It opens ``.ovr`` and ``.msk`` files with
            any driver, so pixels are read without. In neither case is the folder listed.
        **options: Further settings.
    """
    settings = {
        "GDAL_CACHEMAX": _CACHE_BYTES,
        "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE" if sidecars else "EMPTY_DIR",
    }
    try:
        with rasterio.Env(session=DummySession(), **settings, **options):
            yield
    except (RasterioError, UnicodeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise UserError(
            f"{path}: damaged, or not an image that GDAL reads ({cause}). Replace or remove it."
        ) from None


@contextlib.contextmanager
def open_dataset(path: PathLike, driver: str = "GTiff", **options: str) -> Iterator[Any]:
    """Open a rasterio dataset for reading. Enter it inside :func:`gdal_calls`."""
    path = Path(path).absolute()  # A relative name could be taken for a URL.
    with contextlib.ExitStack() as stack:
        # GDAL keeps /vsi... for file systems of its own, and rasterio takes only UTF-8 names.
        if re.search("^/vsi|[\ud800-\udfff]", str(path)):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            link = Path(folder, "image" + path.suffix.encode("ascii", "replace").decode())
            for target, name in zip(
                [path, *map_sidecars(path)], [link, *map_sidecars(link)], strict=True
            ):
                if not name.is_symlink():
                    name.symlink_to(target)
            path = link
        dataset = _Reader(str(path), driver=driver, **options)
        with contextlib.closing(dataset):
            yield dataset


def encode_tiff(pixels: np.ndarray, colour_bands: Sequence[int] = (), **place: Any) -> bytes:
    """Return a lossless TIFF of ``[H, W, bands]``, with no band tagged as alpha.

    ``colour_bands`` are tagged as red, green and blue. ``place`` is a ``transform`` and a ``crs``.
    """
    bands = pixels.transpose(2, 0, 1)
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    options = {"compress": "deflate", "predictor": 2, "zlevel": 1, **place}
    options["photometric"] = "rgb" if tuple(colour_bands) == (1, 2, 3) else "minisblack"
    with rasterio.Env(session=DummySession()), rasterio.MemoryFile() as memory:
        with contextlib.closing(
            _Writer(memory.name, "w", "GTiff", dtype=bands.dtype, **shape, **options)
        ) as file:
            if len(colour_bands) == 3:
                roles = dict(zip(colour_bands, ("red", "green", "blue"), strict=True))
                file.colorinterp = [ColorInterp[roles.get(n, "undefined")] for n in file.indexes]
            file.write(bands)
        return memory.read()


def read_georeferencing(path: PathLike) -> tuple[Affine | None, CRS | None]:
    """Return the transform from stored pixels to the map, and the map's coordinate system."""
    with open(path, "rb") as file:
        start = file.read(8)
    driver = next((name for magic, name in _DRIVERS.items() if start.startswith(magic)), None)
    if driver is None:
        return None, None
    with gdal_calls(path, sidecars=True), open_dataset(path, driver) as dataset:
        transform, crs = dataset.transform, dataset.crs
        # GDAL passes over the .prj that other programs write beside a world file.
        if not crs and (prj := Path(path).with_suffix(".prj")).is_file():
            with contextlib.suppress(OSError, ValueError):  # The caller says that there is none.
                crs = CRS.from_wkt(prj.read_text("utf-8-sig", "replace").strip())
    if transform.is_identity or transform.is_degenerate:
        return None, None
    return transform, crs or None

"""What the images hold: their bands and ranges, and how a config should read them."""

import math
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmext.datasets import Problem
from mmext.datasets.io.decoded import DecodedSource, check_jpeg
from mmext.datasets.io.raster import Raster, open_raster
from mmext.datasets.io.source import check_size
from mmext.datasets.io.stretch import Range, ReadOptions, joint_range
from mmext.utils.text import format_names

from .problems import warning

# All but a few glints and dead pixels.
BULK = (0.1, 99.9)
_SAMPLE = 2**14
# Larger images are decoded one at a time.
_SHARED_PIXELS = 2**24
_large_image_lock = threading.Lock()


@dataclass(frozen=True)
class ImageFacts:
    """What opening one image showed.

    Attributes:
        size: ``(width, height)``.
        is_tiff: Whether it is a TIFF file.
        bands: Their number, without true alpha. 0 if it was not decoded.
        dtype: The name of their type.
        shown: The bands that are read.
        ends: Each band's least and greatest value, if it has data. Empty for 8-bit colour or grey.
        bulk: Likewise, its percentiles ``BULK``.
    """

    size: tuple[int, int]
    is_tiff: bool = False
    bands: int = 0
    dtype: str = "uint8"
    shown: tuple[int, ...] = ()
    ends: Sequence[Range | None] = ()
    bulk: Sequence[Range | None] = ()


def inspect_image(path: Path, options: ReadOptions, *, decode: bool, whole: bool) -> ImageFacts:
    """Open an image, and raise :class:`UserError` for all that would stop its reading.

    Args:
        path: The file.
        options: How it is to be read.
        decode: Whether to pass over its pixels, and not only its header.
        whole: Whether it is to be read whole, and so must be within the limit on pixels.
    """
    with open_raster(path, options) as raster:
        size, source = raster.size, raster.source
        if whole:
            check_size(path, *size)
        is_tiff = not isinstance(source, DecodedSource)
        if not decode:
            return ImageFacts(size, is_tiff, shown=raster.bands if is_tiff else ())
        with _large_image_lock if math.prod(size) > _SHARED_PIXELS else nullcontext():
            if (count := check_jpeg(path)) >= max(options.bands or [1]):
                return ImageFacts(size, bands=count)
            count, shown = source.count - source.has_alpha, raster.bands
            if options.value_range != "image":
                raster.ranges  # noqa: B018 - It refuses a type that needs a range.
            if source.dtype == np.uint8 and count <= 3:
                if is_tiff:
                    raster.measure()
                return ImageFacts(size, is_tiff, count, shown=shown)
            every_band = ReadOptions(bands=tuple(range(1, count + 1)))
            found = Raster(path, source, every_band).measure(_SAMPLE)
        ends = [band and (band.low, band.high) for band in found]
        bulk = [band and band.percentiles(BULK) for band in found]
        return ImageFacts(size, is_tiff, count, source.dtype.name, shown, ends, bulk)


def count_kinds(images: Sequence[ImageFacts]) -> dict[tuple[int, str], int]:
    """Count the decoded images by their number of bands and type, the commonest first."""
    return dict(Counter((one.bands, one.dtype) for one in images if one.bands).most_common())


def band_ranges(images: Sequence[ImageFacts]) -> dict[int, tuple[float, float, float, float]]:
    """Give by band the least value, the typical image's ``BULK``, and the greatest value."""
    ranges = {}
    for index in range(max((len(one.ends) for one in images), default=0)):
        measured = [one for one in images if index < len(one.ends) and one.ends[index]]
        if measured:
            least, greatest = joint_range(one.ends[index] for one in measured)
            low, high = np.median(np.array([one.bulk[index] for one in measured]), axis=0).tolist()
            ranges[index + 1] = (least, low, high, greatest)
    return ranges


def choose_reading(images: Sequence[ImageFacts], bands: Sequence[int] | None) -> ReadOptions:
    """Return how a written config reads these images: each is stretched over its own values."""
    deep = [one for one in images if one.dtype != "uint8"]
    shares = []
    for one in deep:
        indices = [band - 1 for band in one.shown if band <= one.bands]
        least, greatest = joint_range(one.ends[index] for index in indices)
        low, high = joint_range(one.bulk[index] for index in indices)
        shares.append((high - low) / (greatest - least) if high > low else 1)
    # A few extreme pixels would leave all others under 32 grey levels.
    if deep and np.median(shares) < 1 / 8:
        return ReadOptions.of(None, bands, BULK)
    # Bands of other wavelengths than the colours' often lie in other ranges.
    if deep and len(set(bands or ())) > 1:
        return ReadOptions.of(None, bands, (0, 100))
    return ReadOptions.of("image", bands)


def unread_bands(images: Sequence[ImageFacts]) -> str | None:
    """Return a note on the bands that are left out by default, if there are any."""
    wide = next((one for one in images if one.shown and one.bands > len(set(one.shown))), None)
    if wide is None:
        return None
    every = " ".join(map(str, range(1, wide.bands + 1) if wide.bands > 2 else (1, 2, 1)))
    return (
        f"Of {wide.bands} bands, only {', '.join(map(str, wide.shown))} would be read. Choose "
        f"others with --bands, or all with --bands {every}."
    )


def check_reading(
    name: str, images: dict[Path, ImageFacts], options: ReadOptions | None
) -> Iterator[Problem]:
    """Warn of a split that its pipeline reads badly. No ``options``: with ``LoadImageFromFile``."""
    if options is None:
        # It reads 8-bit colour rightly, and one deep band but for the lower bits.
        if misread := [
            path.name for path, one in images.items() if one.is_tiff and len(one.ends) > 1
        ]:
            yield warning(
                "bands",
                f"{name}: LoadImageFromFile misreads many TIFFs that have over three bands, or "
                f"several of over 8 bits, such as {format_names(misread)}. Use mmext.LoadImage.",
            )
    elif isinstance(options.value_range, tuple):
        pairs = np.reshape(options.value_range, (-1, 2))
        deep = [one for one in images.values() if one.dtype != "uint8"]
        found = band_ranges(deep)
        for position, band in enumerate(deep[0].shown if deep else ()):
            (low, high), ends = pairs[position % len(pairs)], found.get(band, (0, 0, 0, 0))[::3]
            if ends[0] < ends[1] and np.ptp(np.clip(ends, low, high)) < (high - low) / 16:
                yield warning(
                    "bands",
                    f"{name}: band {band} has values from {ends[0]:g} to {ends[1]:g}, which keep "
                    f"under 17 grey levels with value_range ({low:g}, {high:g}). Fit it to them.",
                )


def check_same_bands(
    name: str, trained: ReadOptions | None, scored: ReadOptions | None
) -> Iterator[Problem]:
    """Warn of a scored split whose pipeline reads other bands than training does."""
    if trained and scored and (trained.bands or (1, 2, 3)) != (scored.bands or (1, 2, 3)):
        yield warning(
            "bands",
            f"{name} is read with bands={scored.bands}, and train with bands={trained.bands}. "
            "Unless its images are of another kind, give each mmext.LoadImage the same.",
        )

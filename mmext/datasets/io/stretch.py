"""Which bands of an image are read, and which of their values become 0 and 255."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmext.utils.arguments import Arguments, are_numbers

Range = tuple[float, float]
ValueRange = Sequence[float] | Sequence[Sequence[float]] | str | None

_SAMPLE_PIXELS = 2**20


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of :class:`~mmext.datasets.LoadImage`, checked. Make it with :meth:`of`."""

    value_range: Any = None
    bands: tuple[int, ...] | None = None
    percentiles: Range | None = None

    @classmethod
    def of(
        cls,
        value_range: ValueRange = None,
        bands: Sequence[int] | None = None,
        percentiles: Sequence[float] | None = None,
        owner: object = None,
    ) -> "ReadOptions":
        """Check the arguments. A message names the class of ``owner``."""
        check = Arguments(owner)
        if bands is not None:
            if not are_numbers(bands) or len(bands) == 2:
                expected = "one band's number, or three or more, such as (4, 1, 2) or (1, 2, 1)"
                raise check.error("bands", expected, bands)
            bands = tuple(check.integer("each of bands", band) for band in bands)
        if percentiles is not None:
            low, high = percentiles = check.interval("percentiles", percentiles)
            if not 0 <= low < high <= 100:
                raise check.error("percentiles", "two different numbers from 0 to 100", percentiles)
            if value_range not in (None, "image"):
                raise check.error("value_range", "'image' or None with percentiles", value_range)
            return cls("image", bands, (low, high))
        if value_range is None or (isinstance(value_range, str) and value_range == "image"):
            return cls(value_range, bands)
        if isinstance(value_range, np.ndarray):
            value_range = value_range.tolist()
        if not (isinstance(value_range, list | tuple) and any(map(are_numbers, value_range))):
            return cls(_checked_range(check, value_range), bands)
        if len(value_range) != len(bands or "RGB"):
            raise check.error("value_range", "one pair, or a pair for each of bands", value_range)
        return cls(tuple(_checked_range(check, pair) for pair in value_range), bands)

    @property
    def channels(self) -> int:
        """The number of channels that an image has once it is read."""
        return max(len(self.bands or ()), 3)


def swap_red_and_blue(items: Sequence) -> list:
    """Bands are named as red, green and blue, and OpenMMLab holds pixels as blue, green and red."""
    return [*items[2::-1], *items[3:]]


def _checked_range(check: Arguments, pair: Any) -> Range:
    low, high = check.interval("value_range (unless 'image')", pair)
    if low == high:
        raise check.error("value_range", "wider than one value", pair)
    return low, high


def measure_ranges(
    parts: Iterable[tuple[np.ndarray, np.ndarray | None]], pixels: int, percentiles: Range | None
) -> list[Range | None]:
    """Return each band's least and greatest value, or its percentiles. None: it has no data.

    Args:
        parts: The image's ``[H, W, C]`` values, a part at a time, each with where they are data.
        pixels: The number of pixels in all parts.
        percentiles: From 0 to 100. They are exact up to a million pixels, and then of a sample.
    """
    step = math.ceil(pixels / _SAMPLE_PIXELS)
    ends: dict[int, list[np.ndarray]] = {}
    rng = np.random.default_rng(0)
    for values, valid in parts:
        for band in range(values.shape[2]):
            known = np.ascontiguousarray(values[..., band]).reshape(-1)
            if valid is not None:
                known = known[valid[..., min(band, valid.shape[2] - 1)].reshape(-1)]
            kept = ends.setdefault(band, [])
            if known.size and percentiles is None:
                kept.append(np.array([known.min(), known.max()]))
            elif known.size:
                # Not every n-th value, which could fall on the same few columns.
                kept.append(known if step == 1 else rng.choice(known, -(-known.size // step)))
    ranges: list[Range | None] = []
    for kept in ends.values():
        if not kept:
            ranges.append(None)
            continue
        sample = np.concatenate(kept).astype(np.float64)
        low, high = np.percentile(sample, percentiles or (0, 100))
        # Where nearly all is one value, as in a calm sea, the rest is what there is to see.
        ranges.append((float(low), float(high)) if low < high else (sample.min(), sample.max()))
    return ranges


def joint_range(ranges: Iterable[Range | None]) -> Range:
    """Return the least range that holds them all."""
    ends = [end for pair in ranges for end in pair or ()]
    return min(ends, default=0.0), max(ends, default=0.0)


def to_uint8(values: np.ndarray, ranges: Sequence[Range]) -> np.ndarray:
    """Stretch ``[H, W, C]`` values, each channel from its range to 0..255. NaN becomes 0."""
    lows = np.array([low for low, _ in ranges], np.float32)
    gains = np.array([255 / (high - low) if high > low else 0 for low, high in ranges], np.float32)
    height, width, channels = values.shape
    with np.errstate(over="ignore", invalid="ignore"):
        # Whole rows, since NumPy is slow over a last axis as short as the channels.
        scaled = values.astype(np.float32).reshape(height, width * channels)
        scaled -= np.tile(lows, width)
        scaled *= np.tile(gains, width)
    if values.dtype.kind == "f":
        scaled[np.isnan(scaled)] = 0
    np.rint(scaled.clip(0, 255, out=scaled), out=scaled)
    return scaled.astype(np.uint8).reshape(values.shape)

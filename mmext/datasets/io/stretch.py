"""Which bands of an image are read, and which of their values become 0 and 255."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmext.utils import UserError
from mmext.utils.arguments import Arguments, are_numbers

Range = tuple[float, float]
ValueRange = Sequence[float] | Sequence[Sequence[float]] | str | None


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
        if isinstance(value_range, np.ndarray):
            value_range = value_range.tolist()
        if bands is not None:
            bands = [bands] if isinstance(bands, int) else bands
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
        if value_range is None or value_range == "image":
            return cls(value_range, bands)
        if not (isinstance(value_range, list | tuple) and any(map(are_numbers, value_range))):
            return cls(_checked_range(check, value_range), bands)
        if len(value_range) != len(bands or "RGB"):
            raise check.error("value_range", "one pair, or a pair for each of bands", value_range)
        return cls(tuple(_checked_range(check, pair) for pair in value_range), bands)

    def stated(self, *names: str) -> dict[str, Any]:
        """Return the arguments that are not None, of these or of all."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return {name: given[name] for name in names or given if name in given}

    @property
    def depends_on_bands(self) -> bool:
        """Whether a band's stretch changes with the others that are chosen, or with their order."""
        if self.value_range == "image":
            return self.percentiles is None
        return np.ndim(self.value_range) == 2

    @property
    def channels(self) -> int:
        """The number of channels that an image has once it is read."""
        return max(len(self.bands or ()), 3)

    def check_loaded(self, image: np.ndarray) -> None:
        """Raise :class:`UserError` for an array that is not as an image is once it is read."""
        if not (image.dtype == np.uint8 and image.shape[2:] == (self.channels,) and image.size):
            raise UserError(
                f"An image must be uint8 BGR of [height, width, {self.channels}], got "
                f"{image.dtype} of {list(image.shape)}. Convert it, or give its file's path."
            )


def swap_red_and_blue(items: Sequence) -> list:
    """Bands are named as red, green and blue, and OpenMMLab holds pixels as blue, green and red."""
    return [*items[2::-1], *items[3:]]


def _checked_range(check: Arguments, pair: Any) -> Range:
    low, high = check.interval("value_range (unless 'image')", pair)
    if low == high:
        raise check.error("value_range", "wider than one value", pair)
    return low, high


class BandValues(NamedTuple):
    """A band's least and greatest value, and a random sample of its values."""

    low: float
    high: float
    sample: np.ndarray

    def percentiles(self, shares: Range) -> Range:
        """Return the values at two percentiles. 0 and 100 are exact, whatever the sample."""
        if shares == (0, 100):
            return self.low, self.high
        low, high = np.percentile(self.sample.astype(np.float64), shares).tolist()
        return low if shares[0] else self.low, high if shares[1] < 100 else self.high

    def stretch(self, shares: Range) -> Range:
        """Return those, or the ends if nearly all is one value, so that the rest still shows."""
        low, high = self.percentiles(shares)
        return (low, high) if low < high else (self.low, self.high)


def measure_bands(
    parts: Iterable[tuple[np.ndarray, np.ndarray | None]], share: float = 0
) -> list[BandValues | None]:
    """Return each band's values, or None for one that has no data.

    Args:
        parts: An image's ``[H, W, C]`` values, a part at a time, each with where they are data.
        share: The share of the values to keep as a sample.
    """
    found: dict[int, list[BandValues]] = {}
    rng = np.random.default_rng(0)
    for values, valid in parts:
        for band in range(values.shape[2]):
            known = np.ascontiguousarray(values[..., band]).reshape(-1)
            if valid is not None:
                known = known[valid[..., min(band, valid.shape[2] - 1)].reshape(-1)]
            kept = found.setdefault(band, [])
            if known.size:
                # Not every n-th value, which could fall on the same few columns.
                sample = known if share >= 1 else rng.choice(known, math.ceil(known.size * share))
                kept.append(BandValues(float(known.min()), float(known.max()), sample))
    return [
        BandValues(*joint_range(kept), np.concatenate([one.sample for one in kept]))
        if kept
        else None
        for kept in found.values()
    ]


def joint_range(ranges: Iterable[Range | BandValues | None]) -> Range:
    """Return the least range that holds them all."""
    ends = [end for pair in ranges if pair for end in (pair[0], pair[1])]
    return min(ends, default=0.0), max(ends, default=0.0)


def to_uint8(values: np.ndarray, ranges: Sequence[Range]) -> np.ndarray:
    """Stretch ``[H, W, C]`` values, each channel from its range to 0..255. NaN becomes 0."""
    exact = np.result_type(values.dtype, np.float32)  # float32 cannot tell all int32 apart.
    lows = np.array([low for low, _ in ranges], exact)
    gains = np.array([255 / (high - low) if high > low else 0 for low, high in ranges], exact)
    height, width, channels = values.shape
    with np.errstate(over="ignore", invalid="ignore"):
        # Whole rows, since NumPy is slow over a last axis as short as the channels.
        scaled = values.astype(exact).reshape(height, width * channels)
        scaled -= np.tile(lows, width)
        scaled *= np.tile(gains, width)
    if values.dtype.kind == "f":
        scaled[np.isnan(scaled)] = 0
    np.rint(scaled.clip(0, 255, out=scaled), out=scaled)
    return scaled.astype(np.uint8).reshape(values.shape)

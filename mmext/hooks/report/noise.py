"""Telling a difference between two mean times from their noise."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

# Fewer sampled iterations than this say too little about their own spread.
LEAST_SAMPLES = 5
STANDARD_ERRORS = 3


class Mean(NamedTuple):
    """A mean, and its standard error, which is infinite where that is unknown."""

    value: float
    error: float

    def times(self, factor: float) -> "Mean":
        return Mean(self.value * factor, self.error * factor)


def differ(first: Mean, second: Mean) -> bool:
    return abs(second.value - first.value) > STANDARD_ERRORS * math.hypot(first.error, second.error)


class Noise:
    """The sums and the sums of squares of named times, over iterations."""

    def __init__(self) -> None:
        self._sums: defaultdict[Hashable, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, times: Mapping[Any, float]) -> None:
        """Add one iteration's times. A name that it lacks counts as zero."""
        for name, ms in times.items():
            sums = self._sums[name]
            sums[0] += ms
            sums[1] += ms * ms

    def error(self, name: Hashable, count: int, ranks: int) -> float:
        """The standard error of the mean of ``count`` iterations, counting each rank's."""
        # Ranks wait for each other, so those of one iteration are one sample.
        samples = count / ranks
        if name not in self._sums or samples < LEAST_SAMPLES:
            return math.inf
        total, squares = self._sums[name]
        return math.sqrt(max(squares - total * total / count, 0.0) / (count - 1) / samples)

"""Series over iterations, in bounded memory."""

from collections.abc import Hashable
from dataclasses import dataclass

MOST_BINS = 200


@dataclass(slots=True)
class Bin:
    """The values of one series over a span of iterations."""

    count: int
    iterations: int  # Their sum.
    total: float
    highest: float

    @property
    def middle(self) -> float:
        return self.iterations / self.count

    @property
    def mean(self) -> float:
        return self.total / self.count

    def merge(self, other: "Bin") -> None:
        self.count += other.count
        self.iterations += other.iterations
        self.total += other.total
        self.highest = max(self.highest, other.highest)


class Bins:
    """Named series on shared bins, which double in width whenever there are too many."""

    def __init__(self) -> None:
        self.width = 1
        self._bins: dict[int, dict[Hashable, Bin]] = {}

    def add(self, name: Hashable, iteration: int, value: float) -> None:
        bins = self._bins.setdefault(iteration // self.width, {})
        _merge_into(bins, name, Bin(1, iteration, value, value))
        while len(self._bins) > MOST_BINS:
            self._widen()

    def rows(self) -> list[dict[Hashable, Bin]]:
        """For each span of iterations in order, the series that have values in it."""
        return [self._bins[index] for index in sorted(self._bins)]

    def series(self, name: Hashable) -> list[Bin]:
        return [row[name] for row in self.rows() if name in row]

    def _widen(self) -> None:
        narrow, self._bins = self._bins, {}
        self.width *= 2
        for index, bins in narrow.items():
            wide = self._bins.setdefault(index // 2, {})
            for name, one in bins.items():
                _merge_into(wide, name, one)


def _merge_into(bins: dict[Hashable, Bin], name: Hashable, one: Bin) -> None:
    if name in bins:
        bins[name].merge(one)
    else:
        bins[name] = one

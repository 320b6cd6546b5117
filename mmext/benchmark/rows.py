"""What was measured. These classes' fields are those of the JSON file."""

import statistics
from dataclasses import dataclass, field

FORMAT_VERSION = 1
REFERENCE = "reference"


@dataclass
class Measurement:
    """One library's time for one call, in milliseconds.

    ``status`` is ``'timed'``, or says why there is no time: the contender ``'lacks'`` the operator,
    its result ``'differs'``, it ``'failed'`` with an error, ``'crashed'``, or is ``'too slow'``.
    ``spread`` is half the range of the turns, over their median.
    """

    status: str = "timed"
    note: str = ""
    turns_ms: list[float] = field(default_factory=list)
    median_ms: float | None = None
    spread: float | None = None

    def add(self, ms: float) -> None:
        self.turns_ms.append(ms)
        self.median_ms = statistics.median(self.turns_ms)
        if len(self.turns_ms) > 1:
            self.spread = (max(self.turns_ms) - min(self.turns_ms)) / 2 / self.median_ms


@dataclass
class Row:
    """One workload in one setting. ``extra_bytes`` is ``peak_bytes`` less the results."""

    operator: str
    workload: str
    size: str
    grown_from: str | None
    passes: str
    dtype: str
    layout: str
    threads: int
    instruction_set: str
    mmext: Measurement = field(default_factory=Measurement)
    peers: dict[str, Measurement] = field(default_factory=dict)
    plain: dict[str, Measurement] = field(default_factory=dict)
    peak_bytes: int | None = None
    extra_bytes: int | None = None
    bytes: int = 0
    flops: int = 0
    io_efficiency: float | None = None
    compute_efficiency: float | None = None

    def speed_up(self, other: Measurement | None) -> float | None:
        """How many times as fast as ``other`` mmext is, if both have a time."""
        if other is None or other.median_ms is None or self.mmext.median_ms is None:
            return None
        return other.median_ms / self.mmext.median_ms

    def fastest_peer(self) -> str | None:
        """The name of the fastest other library. The reference does not count as one."""
        times = {n: t.median_ms for n, t in self.peers.items() if t.median_ms and n != REFERENCE}
        return min(times, key=times.__getitem__, default=None)

    def speed_up_over_peers(self) -> float | None:
        return self.speed_up(self.peers.get(self.fastest_peer() or ""))

    def grew_from(self, other: "Row") -> bool:
        """Whether this is the large version of ``other``, in the same setting."""
        same = ("operator", "passes", "dtype", "layout", "threads", "instruction_set")
        return other.workload == self.grown_from and all(
            getattr(self, name) == getattr(other, name) for name in same
        )

    def work_over(self, other: "Row") -> float:
        """How many times as much work as ``other`` this is, in FLOPs or else in bytes."""
        return self.flops / other.flops if other.flops else self.bytes / other.bytes

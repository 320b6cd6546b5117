"""Where the time of one phase's iterations went."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, TypeVar

from ..breakdown import DATA, OPERATORS, OPTIMISER, REST, Breakdown
from .bins import Bins
from .lines import Record, train_iteration
from .noise import Noise

STEP, ITERATION, UNRECORDED = "step", "iteration", "operators with lost records"
_Key = TypeVar("_Key", bound=Hashable)


class Detail(IntEnum):
    """How far the records divide what the operators leave of an iteration."""

    STEP = 0  # Not at all, and the wait for data is unknown.
    ITERATION = 1  # Into data loading, the optimiser and the rest.
    TORCH = 2  # The rest too, into torch's operators and Python.


class Place(NamedTuple):
    """What a row of the layer table is about. Shapes are no part of it, as they keep changing."""

    layer: str | None
    op: str
    direction: str


@dataclass(slots=True)
class Work:
    """Sums over calls. ``io_ms`` and ``compute_ms`` are what they would take at the peak rates."""

    calls: float = 0.0
    ms: float = 0.0
    bytes: float = 0.0
    flops: float = 0.0
    io_ms: float = 0.0
    compute_ms: float = 0.0

    def add_record(self, record: Record) -> None:
        ms = record["ms"]
        self.calls += record.get("calls") or 0.0
        self.ms += ms
        self.bytes += record.get("bytes") or 0.0
        self.flops += record.get("flops") or 0.0
        self.io_ms += (record.get("io_efficiency") or 0.0) * ms
        self.compute_ms += (record.get("compute_efficiency") or 0.0) * ms

    def add(self, other: "Work", factor: float) -> None:
        self.calls += other.calls * factor
        self.ms += other.ms * factor
        self.bytes += other.bytes * factor
        self.flops += other.flops * factor
        self.io_ms += other.io_ms * factor
        self.compute_ms += other.compute_ms * factor


@dataclass
class RankTotals:
    """Sums over one rank's sampled iterations."""

    iterations: int = 0
    data_ms: float = 0.0
    step_ms: float = 0.0
    operators_ms: float = 0.0


class Timing:
    """Sums of ``step_profile.jsonl`` and ``op_profile.jsonl``. Means are over ranks too.

    Attributes:
        bins: The series ``DATA``, ``STEP`` and, for each operator, ``('op', name)``.
        noise: Of ``STEP``, ``ITERATION``, each part by name, each ``(op, direction)`` and each
            ``Place``.
    """

    def __init__(self) -> None:
        self.bins, self.noise = Bins(), Noise()
        self.ranks: defaultdict[int, RankTotals] = defaultdict(RankTotals)
        self._breakdown = Breakdown()
        self._latest_step: dict[int, tuple[int, int]] = {}
        self._work: defaultdict[tuple[str | None, str, str], Work] = defaultdict(Work)
        self._position: tuple[int, int, int] | None = None
        self._place_ms: defaultdict[tuple[str | None, str, str], float] = defaultdict(float)

    def add_step(self, record: Record, rank: int) -> None:
        self._count_step(record, rank)
        self._breakdown.add(record)
        position = train_iteration(record), record["iter"]
        self._latest_step[rank] = max(position, self._latest_step.get(rank, position))
        self.ranks[rank].data_ms += record["data_ms"]
        self.bins.add(DATA, train_iteration(record), record["data_ms"])
        step, data, optimiser = record["step_ms"], record["data_ms"], record["optimizer_ms"]
        rest = step - record["operators_ms"] - optimiser
        self.noise.add({ITERATION: step + data, DATA: data, OPTIMISER: optimiser, REST: rest})

    def add_call(self, record: Record, rank: int, has_step_records: bool) -> None:
        position = train_iteration(record), record["iter"], rank
        if position != self._position:
            # A kill can fall between the writes of an iteration's calls and of its step.
            if has_step_records and position[:2] > self._latest_step.get(rank, (-1, -1)):
                return
            self.finish()
            self._position = position
            if not has_step_records:
                self._count_step(record, rank)
        place = record.get("layer"), record["op"], record["direction"]
        self._place_ms[place] += record["ms"]
        self._work[place].add_record(record)

    def finish(self) -> None:
        """Close the iteration whose calls were being added."""
        if self._position is not None:
            iteration, _, rank = self._position
            ops: defaultdict[str, float] = defaultdict(float)
            kernels: defaultdict[tuple[str, str], float] = defaultdict(float)
            for (_, op, direction), ms in self._place_ms.items():
                ops[op] += ms
                kernels[op, direction] += ms
            self.noise.add(self._place_ms)
            self.noise.add(kernels)
            for op, ms in ops.items():
                self.bins.add(("op", op), iteration, ms)
                self.ranks[rank].operators_ms += ms
        self._position = None
        self._place_ms.clear()

    @property
    def iterations(self) -> int:
        """How many were sampled, counting each rank's."""
        return sum(totals.iterations for totals in self.ranks.values())

    def error(self, key: Hashable) -> float:
        """The standard error of a mean. ``key`` is one of those of ``noise``."""
        return self.noise.error(key, self.iterations, len(self.ranks))

    @property
    def detail(self) -> Detail:
        if self._breakdown.steps < self.iterations:
            return Detail.STEP
        rest = set(self._breakdown.parts()) - {DATA, OPERATORS, OPTIMISER, REST}
        return Detail.TORCH if rest else Detail.ITERATION

    @property
    def iteration_ms(self) -> float:
        """The step, with the wait for data where that is known."""
        return sum(self._breakdown.parts().values()) if self.detail else self.step_ms

    @property
    def step_ms(self) -> float:
        return sum(totals.step_ms for totals in self.ranks.values()) / self.iterations

    def means(self, key: Callable[[Place], _Key]) -> dict[_Key, Work]:
        """The work of a mean iteration, grouped by ``key``, slowest first."""
        factor = 1 / self.iterations
        groups: defaultdict[_Key, Work] = defaultdict(Work)
        for place, work in self._work.items():
            groups[key(Place(*place))].add(work, factor)
        return dict(sorted(groups.items(), key=lambda item: -item[1].ms))

    def operators(self) -> dict[str, float]:
        """Each operator's milliseconds in a mean iteration, both directions together."""
        return {op: work.ms for op, work in self.means(lambda place: place.op).items()}

    def other_parts(self, detail: Detail) -> dict[str, float]:
        """The milliseconds that make up a mean iteration together with :meth:`operators`."""
        itemised = sum(self.operators().values())
        if detail == Detail.STEP:
            return {REST: max(self.step_ms - itemised, 0.0)}
        parts = self._breakdown.parts()
        # More than the records' rounding: lines of op_profile.jsonl were cut or damaged.
        if (lost := parts.pop(OPERATORS, 0.0) - itemised) > 0.005:
            parts[UNRECORDED] = lost
        if detail < self.detail:
            finer = [name for name in parts if name not in (DATA, OPTIMISER, UNRECORDED)]
            parts[REST] = sum(parts.pop(name) for name in finer)
        return parts

    def sentence(self) -> str:
        """Names the bottleneck, in the words of the run's log where the records allow."""
        operators = self.operators()
        if self.detail:
            return self._breakdown.sentence(operators)
        if not operators or not self.step_ms:
            return "No iteration was timed."
        op, ms = next(iter(operators.items()))
        return (
            f"The slowest operator is {op}, with {ms / self.step_ms:.0%} of the step. All "
            f"operators together take {sum(operators.values()) / self.step_ms:.0%}."
        )

    def _count_step(self, record: Record, rank: int) -> None:
        self.ranks[rank].iterations += 1
        self.ranks[rank].step_ms += record["step_ms"]
        self.bins.add(STEP, train_iteration(record), record["step_ms"])
        self.noise.add({STEP: record["step_ms"]})

"""What a run's records say of the operators' errors, and of the model's accuracy."""

import math
from collections import defaultdict
from dataclasses import dataclass

from .bins import Bins
from .lines import Record, train_iteration


@dataclass
class CheckCounts:
    """The checks of one operator, in one direction and data type, with the worst of them."""

    checks: int = 0
    failures: int = 0
    error: float = 0.0
    threshold: float = 0.0
    layer: str | None = None
    _severity: tuple[float, float] = (-1.0, 0.0)

    def add(self, record: Record, error: float, share: float) -> None:
        self.checks += 1
        self.failures += not record["passed"]
        if (share, error) > self._severity:
            self._severity = share, error
            self.error, self.threshold, self.layer = error, record["threshold"], record.get("layer")


class Checks:
    """Sums of ``op_accuracy.jsonl``. ``bins`` has each operator's error over its threshold."""

    def __init__(self) -> None:
        self.tallies: defaultdict[tuple[str, str, str], CheckCounts] = defaultdict(CheckCounts)
        self.bins = Bins()

    @property
    def count(self) -> int:
        return sum(tally.checks for tally in self.tallies.values())

    @property
    def failures(self) -> int:
        return sum(tally.failures for tally in self.tallies.values())

    def add(self, record: Record) -> None:
        error, threshold = _error(record), record["threshold"]
        share = error / threshold if threshold else (math.inf if error else 0.0)
        key = record["op"], record["direction"], record.get("dtype") or ""
        self.tallies[key].add(record, error, share)
        self.bins.add(record["op"], train_iteration(record), share)


class Scores:
    """The series of ``model_accuracy.jsonl`` or ``validation.jsonl``, and the latest values."""

    def __init__(self) -> None:
        self.bins = Bins()
        self.latest: dict[str, float | None] = {}
        self._when: dict[str, int] = {}

    def add(self, record: Record) -> None:
        iteration = train_iteration(record)
        for name, value in record["metrics"].items():
            if iteration > self._when.get(name, -1):
                self._when[name], self.latest[name] = iteration, value
            if value is not None:
                self.bins.add(name, iteration, value)


def _error(record: Record) -> float:
    # Records without `error` do not name their rule. Among the operators of their time, those that
    # allow no error at all, and rotated IoU, were judged by the largest difference.
    if "error" in record:
        fields = ["error"]
    elif record["threshold"] == 0 or record["op"] == "box_iou_rotated":
        fields = ["diff3"]
    else:
        fields = ["diff1", "diff2"]
    return max(math.inf if record.get(field) is None else record[field] for field in fields)

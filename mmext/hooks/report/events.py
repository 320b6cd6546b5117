"""A run's failures and warnings, with repeats counted and not kept."""

import re
from dataclasses import dataclass

from .lines import Record, train_iteration

FAILURES = ("not_finite", "op_mismatch", "check_error", "out_of_memory", "stopped")
# For each kind, so that a flood of one cannot push out another.
MOST_GROUPS = 30
_NUMBER = re.compile(r"\d[\d.,]*(?:e[-+]?\d+)?")


@dataclass
class Group:
    """Events that differ only in the numbers of their messages: the first, and their count."""

    first: Record
    rank: int
    count: int
    last: int

    @property
    def iteration(self) -> int:
        return train_iteration(self.first)


class Events:
    """Sums of ``events.jsonl``."""

    def __init__(self) -> None:
        self._kinds: dict[str, dict[tuple[str | None, ...], Group]] = {}
        self._counts: dict[str, int] = {}
        self._failures = set(FAILURES)

    def add(self, record: Record, rank: int) -> None:
        kind, iteration = record["kind"], train_iteration(record)
        self._counts[kind] = self._counts.get(kind, 0) + 1
        if kind == "stopped" and (cause := record.get("cause")):
            self._failures.add(cause)
        groups = self._kinds.setdefault(kind, {})
        words = _NUMBER.sub("", record["message"])
        key = record.get("op"), record.get("direction"), record.get("layer"), words
        group = groups.setdefault(key, Group(record, rank, 0, iteration))
        group.count += 1
        group.last = max(group.last, iteration)
        # Ranks are read one after another, so an earlier event can arrive later.
        if iteration < group.iteration:
            group.first, group.rank = record, rank
        if len(groups) > MOST_GROUPS:
            del groups[max(reversed(groups), key=lambda key: groups[key].iteration)]

    def groups(self, *, failures: bool) -> list[Group]:
        """The failures or the warnings, earliest first."""
        kinds = [kind for kind in self._kinds if (kind in self._failures) == failures]
        groups = [group for kind in kinds for group in self._kinds[kind].values()]
        return sorted(groups, key=lambda group: group.iteration)

    def count(self, *, failures: bool) -> int:
        """How many there were, those that no group has room for included."""
        return sum(n for kind, n in self._counts.items() if (kind in self._failures) == failures)

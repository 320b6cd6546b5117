"""Where a hook's results go: the run's records, its log and its message hub."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from mmengine.runner import Runner

from ..records import append_records

# The hub copies a scalar's whole history at each update, and into each checkpoint.
_SCALAR_HISTORY = 1000


class Event(NamedTuple):
    """A failure or a warning that is yet to be given to :meth:`Journal.event`."""

    kind: str
    message: str
    fields: Mapping[str, Any] = {}


class Journal:
    """Writes records that carry the iteration that the run is at.

    Attributes:
        position: The fields ``iter`` and ``phase``, and ``train_iter`` in a pass after training.
    """

    def __init__(self, runner: Runner) -> None:
        self.position: dict[str, Any] = {}
        self._runner = runner
        self._trained: int | None = None

    def move_to(self, phase: str, batch_idx: int) -> None:
        """Note that an iteration begins."""
        if phase == "train":
            # Outside training, runner.iter would build the training loop and its data set.
            self._trained = self._runner.iter + 1
            self.position = {"iter": self._trained, "phase": phase}
            return
        self.position = {"iter": batch_idx + 1, "phase": phase}
        if self._trained is not None:
            self.position["train_iter"] = self._trained

    @property
    def when(self) -> str:
        """The position in words, as in ``train iteration 7 on rank 1``."""
        rank = f" on rank {self._runner.rank}" if self._runner.world_size > 1 else ""
        return f"{self.position['phase']} iteration {self.position['iter']}{rank}"

    def write(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        """Append records to the file ``name``."""
        placed = ({**self.position, **record} for record in records)
        append_records(self._runner.log_dir, name, self._runner.rank, placed)

    def event(self, kind: str, message: str, *, log: bool = True, **place: Any) -> None:
        """Record a failure or a warning, and with ``log`` put it in the run's log too."""
        self.write("events", [{"kind": kind, "message": message, **place}])
        if log:
            # MMEngine shows only errors from the ranks above 0.
            level = logging.ERROR if self._runner.rank else logging.WARNING
            self._runner.logger.log(level, message)

    def scalar(self, key: str, value: float) -> None:
        """Give the text log and the other back ends a number, under a key such as ``train/x``."""
        hub = self._runner.message_hub
        hub.update_scalar(key, value)
        hub.get_scalar(key).max_length = _SCALAR_HISTORY

"""All that the page shows of one run, gathered in one pass over its records."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from mmext.utils import UserError

from .checks import Checks, Scores
from .events import Events
from .folders import Part, find_parts
from .lines import Record, read_lines, record_files, train_iteration
from .timing import Timing


class Run:
    """Sums over a run's ranks and log folders. Its size does not grow with the run's length.

    Attributes:
        folder: The newest log folder.
        trained: Whether any record is of a training iteration.
        timings: By phase.
        notes: What a reader should know about which records were read.
    """

    def __init__(self, parts: list[Part], notes: list[str]) -> None:
        self.folder = parts[-1].folder
        self.notes = notes
        self.trained = False
        self.timings: defaultdict[str, Timing] = defaultdict(Timing)
        self.checks, self.scores, self.events = Checks(), Scores(), Events()
        for part in parts:
            self._read(part)
        for timing in self.timings.values():
            timing.finish()
        # A run that was killed in a phase's first sample has nothing to show of that phase.
        for phase in [phase for phase, timing in self.timings.items() if not timing.iterations]:
            del self.timings[phase]

    @property
    def name(self) -> str:
        return "/".join(self.folder.resolve().parts[1:][-2:])

    def _read(self, part: Part) -> None:
        for rank, record in self._records(part, "step_profile"):
            self.timings[record["phase"]].add_step(record, rank)
        has_steps = record_files(part.folder, "step_profile")
        for rank, record in self._records(part, "op_profile"):
            self.timings[record["phase"]].add_call(record, rank, rank in has_steps)
        for _, record in self._records(part, "op_accuracy"):
            self.checks.add(record)
        for _, record in self._records(part, "model_accuracy"):
            self.scores.add(record)
        for rank, record in self._records(part, "events"):
            self.events.add(record, rank)

    def _records(self, part: Part, name: str) -> Iterator[tuple[int, Record]]:
        for rank, path in record_files(part.folder, name).items():
            for record in read_lines(path, name, self.notes):
                self.trained = self.trained or record["phase"] == "train"
                if part.until is None or train_iteration(record) <= part.until:
                    yield rank, record


def read_run(folder: Path) -> Run:
    """Read a log folder, or the newest run in a work folder."""
    notes: list[str] = []
    try:
        return Run(find_parts(folder, notes), notes)
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or folder}: {error.strerror}. Check its permissions."
        ) from error

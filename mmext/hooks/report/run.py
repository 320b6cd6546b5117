"""All that the page shows of one run, gathered in one pass over its records."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from mmext.utils import UserError

from .bins import Bins
from .checks import Checks, Scores
from .events import Events
from .folders import Part, find_parts
from .layers import Layers
from .lines import Bookmark, Record, read_lines, record_files, train_iteration
from .timing import Timing, Work

# The files of which the page shows only the latest lines.
_LATEST = ("advice", "layer_updates", "memory_profile", "model_accuracy", "settings")


class Run:
    """Sums over a run's ranks and log folders. Its size does not grow with the run's length.

    Attributes:
        folder: The newest log folder.
        trained: Whether any record is of a training iteration.
        timings: By phase.
        layers: By phase.
        transforms: By phase, the sums for each position and name.
        losses: The series ``loss``.
        latest: By file and phase, the lines of the last iteration, on the first rank that has it.
        notes: What a reader should know about which records were read.
    """

    def __init__(self, parts: list[Part], notes: list[str]) -> None:
        self.parts, self.folder = parts, parts[-1].folder
        self.notes = notes
        self.trained = False
        self.timings: defaultdict[str, Timing] = defaultdict(Timing)
        self.checks, self.scores, self.events = Checks(), Scores(), Events()
        self.layers: defaultdict[str, Layers] = defaultdict(Layers)
        self.transforms: defaultdict[str, defaultdict[tuple[int, str], Work]] = defaultdict(
            lambda: defaultdict(Work)
        )
        self.validation, self.losses = Scores(), Bins()
        self.latest: dict[tuple[str, str], list[Record]] = {}
        self._bookmarks: defaultdict[Path, Bookmark] = defaultdict(Bookmark)
        self.read_new_lines()

    def read_new_lines(self) -> None:
        """Add what has been written since the last reading."""
        for part in self.parts:
            self._read(part)
        for timing in self.timings.values():
            timing.finish()
        for layers in self.layers.values():
            layers.finish()
        # A run that was killed in a phase's first sample has nothing to show of that phase.
        for phase in [phase for phase, timing in self.timings.items() if not timing.iterations]:
            del self.timings[phase]

    @property
    def name(self) -> str:
        return "/".join(self.folder.resolve().parts[1:][-2:])

    def ranks(self, name: str) -> set[int]:
        return {rank for part in self.parts for rank in record_files(part.folder, name)}

    def lines(self, name: str, rank: int) -> Iterator[Record]:
        """Read one rank's records of one kind again, in the order of their writing."""
        for part in self.parts:
            if path := record_files(part.folder, name).get(rank):
                yield from filter(part.includes, read_lines(path, name, [], Bookmark()))

    def _read(self, part: Part) -> None:
        for rank, record in self._records(part, "step_profile"):
            self.timings[record["phase"]].add_step(record, rank)
        has_steps = record_files(part.folder, "step_profile")
        for rank, record in self._records(part, "op_profile"):
            self.timings[record["phase"]].add_call(record, rank, rank in has_steps)
        for _, record in self._records(part, "op_accuracy"):
            self.checks.add(record)
        for rank, record in self._records(part, "layer_profile"):
            self.layers[record["phase"]].add(record, rank)
        for _, record in self._records(part, "transform_profile"):
            place = record["position"], record["transform"]
            self.transforms[record["phase"]][place].add_record(record)
        for _, record in self._records(part, "validation"):
            self.validation.add(record)
        for _, record in self._records(part, "losses"):
            if record.get("loss") is not None:
                self.losses.add("loss", record["iter"], record["loss"])
        for name in _LATEST:
            for _, record in self._records(part, name):
                self._keep_if_latest(name, record)
                if name == "model_accuracy":
                    self.scores.add(record)
        for rank, record in self._records(part, "events"):
            self.events.add(record, rank)

    def _keep_if_latest(self, name: str, record: Record) -> None:
        def age(line: Record) -> tuple[int, int]:
            return train_iteration(line), line["iter"]

        kept = self.latest.setdefault((name, record["phase"]), [])
        if not kept or age(record) > age(kept[0]):
            kept[:] = [record]
        elif age(record) == age(kept[0]) and record.get("rank") == kept[0].get("rank"):
            kept.append(record)

    def _records(self, part: Part, name: str) -> Iterator[tuple[int, Record]]:
        for rank, path in record_files(part.folder, name).items():
            for record in read_lines(path, name, self.notes, self._bookmarks[path]):
                self.trained = self.trained or record["phase"] == "train"
                if part.includes(record):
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

"""Finding the log folders that make up a run."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mmext.utils import UserError

from .lines import FIELDS, Record, record_files, train_iteration

# What MMEngine's runner and checkpoint hook log. Nothing else ties a run to the one it resumed.
_RESUMED = re.compile(r" - resumed epoch: (\d+), iter: (\d+)$")
_SAVED = re.compile(r" - Saving checkpoint at (\d+) (epochs|iterations)$")


class Part(NamedTuple):
    """A log folder, and the last iteration of it that a later part did not make again."""

    folder: Path
    until: int | None = None

    def includes(self, record: Record) -> bool:
        return self.until is None or train_iteration(record) <= self.until


class _Checkpoint(NamedTuple):
    epoch: int
    iteration: int


def find_parts(folder: Path, notes: list[str]) -> list[Part]:
    """The log folders that ``folder`` stands for, oldest first. ``notes`` gets what was chosen."""
    if not folder.is_dir():
        raise UserError(f"There is no folder at {folder}. Name a log folder or a work folder.")
    parts = [Part(folder)] if _has_records(folder) else _newest_run(folder, notes)
    if start := _resumed_from(parts[0].folder):
        advice = " Name the work folder to see them too." if parts[0].folder == folder else ""
        notes.append(
            f"This run was resumed after iteration {start.iteration:,}, and the page lacks the "
            f"iterations up to there.{advice}"
        )
    return parts


def _newest_run(work_dir: Path, notes: list[str]) -> list[Part]:
    # MMEngine names a log folder by its start time, which, unlike a file's time, survives copying.
    earlier = sorted(path for path in work_dir.iterdir() if path.is_dir())
    recorded = [path for path in earlier if _has_records(path)]
    if not recorded:
        raise UserError(
            f"There are no records, such as op_profile.jsonl, in {work_dir} or in the folders "
            "directly in it. Name the log folder or the work folder of a run that had "
            "mmext.OpProfilerHook, mmext.OpAccuracyHook or mmext.ModelAccuracyHook."
        )
    parts = [Part(recorded[-1])]
    among = f"the newest of {len(recorded)} log folders" if recorded[1:] else "the only log folder"
    notes.append(f"Took {recorded[-1].name}, {among} with records in {work_dir}.")
    while start := _resumed_from(parts[0].folder):
        earlier = earlier[: earlier.index(parts[0].folder)]
        # Of several runs that saved a checkpoint of one name, the last one's is what was loaded.
        source = next((path for path in reversed(earlier) if _saved(path, start)), None)
        if source is None:
            break
        notes.append(
            f"{parts[0].folder.name} resumed {source.name}, whose records are included up to "
            f"iteration {start.iteration:,}."
        )
        parts.insert(0, Part(source, start.iteration))
    return parts


def _has_records(folder: Path) -> bool:
    return any(record_files(folder, name) for name in FIELDS)


def _resumed_from(folder: Path) -> _Checkpoint | None:
    found = next(_in_log(folder, _RESUMED), None)
    return None if found is None else _Checkpoint(int(found[1]), int(found[2]))


def _saved(folder: Path, checkpoint: _Checkpoint) -> bool:
    counts = {"epochs": checkpoint.epoch, "iterations": checkpoint.iteration}
    return any(int(found[1]) == counts[found[2]] for found in _in_log(folder, _SAVED))


def _in_log(folder: Path, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
    for path in sorted(folder.glob("*.log")):
        with path.open(encoding="utf-8", errors="replace") as lines:
            yield from filter(None, map(pattern.search, lines))

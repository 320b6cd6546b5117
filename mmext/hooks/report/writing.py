"""Writing the report of one or two log folders."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mmext.utils import UserError, atomic_write
from mmext.utils.arguments import Arguments
from mmext.utils.files import PathLike

from .differences import differences, parting, slowdown
from .run import read_run

PAGE = "op_report.html"
_MOST_PRINTED = 20


@dataclass(frozen=True)
class ReportResult:
    """The page that was written.

    Attributes:
        path: The file.
        notes: Which records were read, and which were left out.
        findings: Of two runs: what differs in their settings, where they part, and their times.
        passed: False if the second run is slower than ``fail_if_slower`` allows.
    """

    path: Path
    notes: list[str]
    findings: list[str] = field(default_factory=list)
    passed: bool = True

    def __str__(self) -> str:
        return "\n".join([*self.notes, *self.findings, f"The report is {self.path}"])


def write_report(folders: Sequence[Path], out: Path | None = None) -> Path:
    """Write the page of one run, or the comparison of two, and return its path.

    Args:
        folders: One or two folders. Each is a log folder, or a work folder, which stands for its
            newest run with records, together with the runs that this one resumed.
        out: The file to write. By default it is ``op_report.html`` in the log folder, or for a
            comparison ``op_comparison.html`` in the second run's.

    Returns:
        The page's path.

    Raises:
        UserError: A folder has no records, they are of a newer version, or ``out`` cannot be
            written.
    """
    return _write(folders, out).path


def report(
    folder: PathLike,
    other: PathLike | None = None,
    *,
    out: PathLike | None = None,
    fail_if_slower: float | None = None,
) -> ReportResult:
    """Draw the hooks' records as one page, or compare two runs.

    Args:
        folder: A log folder or a work folder, as in :func:`mmext.hooks.report.write_report`.
        other: The folder of a second run, to compare the first with.
        out: The file to write, by default in the log folder.
        fail_if_slower: A percentage. The result has not ``passed`` if the second run's iterations
            are longer than the first's by more than this, beyond the noise.

    Returns:
        The page's path, its notes, and what a comparison found.

    Raises:
        UserError: As for ``write_report``, or ``fail_if_slower`` has too few times to judge.
    """
    if fail_if_slower is not None:
        Arguments().number("fail_if_slower", fail_if_slower)
        if other is None:
            raise UserError("--fail-if-slower compares two runs. Name the earlier one first.")
    folders = [Path(one) for one in (folder, other) if one is not None]
    return _write(folders, None if out is None else Path(out), fail_if_slower)


def save_page(page: str, path: Path) -> None:
    """Replace the file in one step, so that a browser never loads half of it."""
    try:
        with atomic_write(path) as partial:
            # A file name that is not UTF-8 reaches Python with surrogates in it.
            partial.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(
            f"Cannot write the report to {path}: {error.strerror}. Name another file with --out."
        ) from error


def _write(
    folders: Sequence[Path], out: Path | None = None, percent: float | None = None
) -> ReportResult:
    # Every process that uses a hook imports this package, and few of them draw.
    from .page import notes_of, render

    if isinstance(folders, str | os.PathLike):
        raise UserError(f"Give the report a list of folders, as in [{os.fspath(folders)!r}].")
    if len(folders) not in (1, 2):
        raise UserError(f"A report is of one folder or of two, but got {len(folders)}.")
    if out is not None and Path(out).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report is a web page, so name a .html file, not {out}.")
    runs = [read_run(Path(folder)) for folder in folders]
    name = PAGE if len(runs) == 1 else "op_comparison.html"
    path = runs[-1].folder / name if out is None else Path(out)
    if len(runs) == 1:
        save_page(render(runs), path)
        return ReportResult(path, notes_of(runs))
    parted = parting(*runs)
    save_page(render(runs, parting=parted), path)
    findings = [
        f"{one.kind}: {one.name} is {one.first} in A and {one.second} in B."
        for one in differences(*runs)
    ]
    if len(findings) > _MOST_PRINTED:
        findings[_MOST_PRINTED:] = [f"The page lists {len(findings) - _MOST_PRINTED} more."]
    findings += parted
    if percent is None:
        return ReportResult(path, notes_of(runs), findings)
    slower, verdict = slowdown(runs[0], runs[1], percent)
    return ReportResult(path, notes_of(runs), [*findings, verdict], not slower)

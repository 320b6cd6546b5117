"""Writing the report of one or two log folders."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mmext.utils import UserError, atomic_write
from mmext.utils.files import PathLike

from .run import read_run


@dataclass(frozen=True)
class ReportResult:
    """The page that was written.

    Attributes:
        path: The file.
        notes: Which records were read, and which were left out.
    """

    path: Path
    notes: list[str]

    def __str__(self) -> str:
        return "\n".join([*self.notes, f"The report is {self.path}"])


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
    folder: PathLike, other: PathLike | None = None, *, out: PathLike | None = None
) -> ReportResult:
    """Draw the hooks' records as one page, or compare two runs.

    Args:
        folder: A log folder or a work folder, as in :func:`mmext.hooks.report.write_report`.
        other: The folder of a second run, to compare the first with.
        out: The file to write, by default in the log folder.

    Returns:
        The page's path, and its notes.
    """
    folders = [Path(one) for one in (folder, other) if one is not None]
    return _write(folders, None if out is None else Path(out))


def _write(folders: Sequence[Path], out: Path | None = None) -> ReportResult:
    # Every process that uses a hook imports this package, and few of them draw.
    from .page import notes_of, render

    if isinstance(folders, str | os.PathLike):
        raise UserError(f"Give the report a list of folders, as in [{os.fspath(folders)!r}].")
    if len(folders) not in (1, 2):
        raise UserError(f"A report is of one folder or of two, but got {len(folders)}.")
    if out is not None and Path(out).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report is a web page, so name a .html file, not {out}.")
    runs = [read_run(Path(folder)) for folder in folders]
    name = "op_report.html" if len(runs) == 1 else "op_comparison.html"
    path = runs[-1].folder / name if out is None else Path(out)
    page = render(runs)
    try:
        with atomic_write(path) as partial:
            # A file name that is not UTF-8 reaches Python with surrogates in it.
            partial.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(
            f"Cannot write the report to {path}: {error.strerror}. Name another file with --out."
        ) from error
    return ReportResult(path, notes_of(runs))

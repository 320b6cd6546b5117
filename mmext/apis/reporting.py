"""``mmext report``."""

import os
from pathlib import Path

from mmext.hooks.report import ReportResult, make_report

_PathLike = str | os.PathLike[str]


def report(
    folder: _PathLike, other: _PathLike | None = None, *, out: _PathLike | None = None
) -> ReportResult:
    """Draw the hooks' records as one page, or compare them with those in ``other``.

    Folders and ``out`` are as in :func:`mmext.hooks.report.write_report`.
    """
    folders = [Path(one) for one in (folder, other) if one is not None]
    return make_report(folders, None if out is None else Path(out))

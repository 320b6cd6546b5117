"""Showing how far a command is through its images, on standard error."""

import sys
import time
from collections.abc import Collection
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from .text import format_names, printable

_SECONDS_BETWEEN_LINES = 10


class ImageProgress:
    """A line for each finished image, under a bar on a terminal.

    A log file gets no bar, but a line every few seconds while one image takes long.
    """

    def __init__(self, images: int, *, shown: bool = True) -> None:
        self._images, self._done, self._shown = images, 0, shown
        self._last_line = time.monotonic()
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            disable=not (shown and sys.stderr.isatty()),
        )
        self._task = self._bar.add_task("", total=images)

    def __enter__(self) -> "ImageProgress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def tiles(self, done: int, total: int) -> None:
        """Note how many of the current image's tiles are done."""
        text = f"[{self._done + 1}/{self._images}] tile {done} of {total}"
        self._bar.update(self._task, completed=self._done + done / total, description=text)
        late = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if self._shown and self._bar.disable and late:
            self._log(text)

    def finish(self, text: str, *, failed: bool = False) -> None:
        """Log the current image's result. A failure is logged even if progress is not shown."""
        self._done += 1
        self._bar.update(self._task, completed=self._done, description="")
        if self._shown or failed:
            outcome = f"skipped: {text}" if failed else text
            self._log(f"[{self._done}/{self._images}] {outcome}")

    def _log(self, text: str) -> None:
        self._last_line = time.monotonic()
        self._bar.console.out(printable(text), highlight=False)


def skipped_message(paths: Collection[Path]) -> str:
    """The closing error message of a command that skipped unreadable inputs."""
    listed = format_names([printable(str(path)) for path in paths])
    return f"{len(paths)} input(s) were skipped: {listed}. The lines above say why."

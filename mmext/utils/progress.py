"""Showing how far a command is, and which lines of its log a brief console shows."""

import logging
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from .text import format_names, printable

_SECONDS_BETWEEN_LINES = 10

NOTICE = {"notice": True}
"""As ``logger.info(text, extra=NOTICE)``: a line that even the brief console shows."""


def is_notice(record: logging.LogRecord) -> bool:
    """Whether a line was logged with :data:`NOTICE`."""
    return getattr(record, "notice", False)


def plain_console(*, stderr: bool = False) -> Console:
    """A console that takes no text for markup or an emoji's code, and draws only on a terminal."""
    stream = sys.stderr if stderr else sys.stdout
    return Console(
        stderr=stderr,
        markup=False,
        emoji=False,
        highlight=False,
        force_interactive=None if stream.isatty() else False,
    )


@contextmanager
def step_progress(steps: int, *, shown: bool = True) -> Iterator[Callable[[str], None]]:
    """Yield a function that announces the next of some long steps, on standard error.

    A terminal gets a spinner with the time so far, and a log file a line for each step.
    """
    console = plain_console(stderr=True)
    bar = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not (shown and console.is_interactive),
    )
    task, numbers = bar.add_task("", total=None), iter(range(1, steps + 1))

    def announce(text: str) -> None:
        line = printable(f"[{next(numbers)}/{steps}] {text}")
        bar.update(task, description=line)
        if not bar.disable:
            bar.start()
            bar.refresh()
        elif shown:
            console.out(line)

    try:
        yield announce
    finally:
        if bar.live.is_started:
            bar.stop()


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
            console=plain_console(stderr=True),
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

    def tiles(self, done: int, total: int, unit: str = "tile") -> None:
        """Note how many of the current image's tiles, or of a video's frames, are done."""
        text = f"[{self._done + 1}/{self._images}] {unit} {done} of {total}"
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
        self._bar.console.out(printable(text))


def skipped_message(paths: Collection[Path]) -> str:
    """The closing error message of a command that skipped unreadable inputs."""
    listed = format_names([printable(str(path)) for path in paths])
    return f"{len(paths)} input(s) were skipped: {listed}. The lines above say why."

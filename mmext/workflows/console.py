"""The brief console of ``train``, ``test`` and ``demo``. The log file is not affected."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.runner import Runner
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from mmext.compat.patching import environment, patch
from mmext.utils.progress import is_notice, plain_console
from mmext.utils.text import printable

from . import summaries

# MMEngine logs these in every training run, about its own use of the two classes.
_NOISE = ('"FileClient" will be deprecated', '"HardDiskBackend" is the alias of')
_SECONDS_BETWEEN_DRAWS, _LINES_IN_A_PIPE, _LOSS_WINDOW = 0.25, 10, 20
_open: ContextVar["RunConsole | None"] = ContextVar("console", default=None)


@contextmanager
def open_console(*, verbose: bool, in_pipes: bool = False) -> Iterator["RunConsole"]:
    """On a terminal, hold back all of MMEngine's output but warnings, for the block.

    Args:
        verbose: Hold nothing back. The console then shows nothing of its own.
        in_pipes: Be brief in a pipe too. A block inside this one gets the same console.
    """
    brief = not verbose and (in_pipes or sys.stdout.isatty())
    console = _open.get() or RunConsole(brief=brief)
    if not brief or _open.get():
        yield console
        return

    def call_handlers(logger: MMLogger, record: logging.LogRecord) -> None:
        for handler in logger.handlers:
            if record.levelno < handler.level:
                continue
            if type(handler) is not logging.StreamHandler:
                handler.handle(record)
            elif handler.filter(record):
                console.show_record(record)

    token = _open.set(console)
    try:
        # torch's profiler writes two lines through the bar at each sample, at any lower level.
        with (
            environment(KINETO_LOG_LEVEL=os.environ.get("KINETO_LOG_LEVEL", "6")),
            patch("brief_console", MMLogger, callHandlers=call_handlers),
        ):
            yield console
    finally:
        _open.reset(token)


class RunConsole:
    """Standard output while a run is brief. Otherwise its methods do nothing."""

    def __init__(self, *, brief: bool) -> None:
        self._brief, self._console = brief, plain_console()

    def say(self, text: str, *, label: str = "", style: str = "") -> None:
        """Print text as it is, above any bar."""
        if self._brief:
            lines = "\n".join(map(printable, text.split("\n")))
            self._console.print(Text.assemble((label, style), lines), soft_wrap=True)

    def show_record(self, record: logging.LogRecord) -> None:
        """Print a line of the log, if it is a warning, an error or a notice."""
        message = record.getMessage().strip()
        if record.levelno >= logging.ERROR:
            self.say(message, label="Error: ", style="bold red")
        elif record.levelno >= logging.WARNING and not message.startswith(_NOISE):
            self.say(message, label="Warning: ", style="bold yellow")
        elif is_notice(record):
            self.say(message)

    @contextmanager
    def watching(self, runner: Runner) -> Iterator[None]:
        """Describe the run that starts in this block, and show its progress, on rank 0."""
        if not self._brief or runner.rank:
            yield
            return
        bars = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=30),
            MofNCompleteColumn(),
            TextColumn("{task.fields[loss]}"),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            # Loader workers are forked, and would inherit a lock that a drawing thread held.
            auto_refresh=False,
            speed_estimate_period=300,
            transient=True,
            redirect_stderr=sys.stderr.isatty(),
            disable=not self._console.is_interactive,
        )
        hook = _ProgressHook(self, bars)
        runner.register_hook(hook)
        try:
            yield
        finally:
            runner.hooks.remove(hook)
            if bars.live.is_started:
                bars.stop()


class _ProgressHook(Hook):
    priority = "LOWEST"

    def __init__(self, console: RunConsole, bars: Progress) -> None:
        self._console, self._bars = console, bars
        self._tasks: dict[str, TaskID] = {}
        self._drawn = 0.0

    def before_train(self, runner: Runner) -> None:
        self._console.say(summaries.describe_run(runner, training=True))
        self._begin("Training", runner.max_iters, runner.iter)

    def after_train_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        done, total = runner.iter + 1, runner.max_iters
        # RuntimeInfoHook has already waited for the loss, so a GPU is not waited for again.
        history = runner.message_hub.log_scalars.get("train/loss")
        loss = "" if history is None else f"loss {history.mean(_LOSS_WINDOW):.4g}"
        self._advance("Training", done, loss)
        if self._bars.disable and done * _LINES_IN_A_PIPE % total < _LINES_IN_A_PIPE:
            self._console.say(f"Iteration {done:,} of {total:,}  {loss}".rstrip())

    def before_val_epoch(self, runner: Runner) -> None:
        self._begin("Validating", len(runner.val_dataloader))

    def after_val_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        self._advance("Validating", batch_idx + 1)

    def after_val_epoch(self, runner: Runner, metrics: Mapping[str, Any] | None = None) -> None:
        if "Validating" in self._tasks:
            self._bars.remove_task(self._tasks.pop("Validating"))
            self._bars.refresh()
        self._console.say(summaries.describe_validation(runner.iter, metrics or {}))

    def before_test_epoch(self, runner: Runner) -> None:
        self._console.say(summaries.describe_run(runner, training=False))
        self._begin("Testing", len(runner.test_dataloader))

    def after_test_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        self._advance("Testing", batch_idx + 1)

    def _begin(self, name: str, total: int, done: int = 0) -> None:
        self._bars.start()
        self._tasks[name] = self._bars.add_task(name, total=total, completed=done, loss="")

    def _advance(self, name: str, done: int, loss: str = "") -> None:
        if name not in self._tasks:  # A loop of the user's own may skip a stage.
            return
        self._bars.update(self._tasks[name], completed=done, loss=loss)
        if time.monotonic() - self._drawn > _SECONDS_BETWEEN_DRAWS:
            self._bars.refresh()
            self._drawn = time.monotonic()

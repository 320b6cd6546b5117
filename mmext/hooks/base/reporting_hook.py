"""What all the hooks share: recording the run's progress, and drawing ``op_report.html``."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmengine.dist import barrier
from mmengine.hooks import Hook, LoggerHook
from mmengine.runner import IterBasedTrainLoop, Runner

from mmext.compat.patching import patch
from mmext.utils import UserError
from mmext.utils.progress import NOTICE

from .progress import Progress

if TYPE_CHECKING:
    from ..report.run import Run

# The page is redrawn after this many seconds, or later if drawing would take more of the run.
REDRAW_SECONDS, REDRAW_SHARE = 180.0, 0.003


class ReportingHook(Hook):
    """Of a runner's hooks of this kind, the last one does the work for all.

    Attributes:
        draws_report: The page is drawn if any of the hooks has this set.
    """

    draws_report: bool
    _training: "_Training | None" = None

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        """Note the batch.

        Args:
            runner: MMEngine's runner.
            batch_idx: The index of the batch.
            data_batch: The batch, as the data loader gave it.
        """
        super().before_train_iter(runner, batch_idx, data_batch)
        if self._training is None or self._training.runner is not runner:
            self._training = _Training(runner) if _reporting(runner)[-1:] == [self] else None
        if self._training is not None:
            self._training.progress.begin_step(batch_idx, data_batch)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        """Record the loss, and redraw the page if that is due.

        Args:
            runner: MMEngine's runner.
            batch_idx: The index of the batch.
            data_batch: The batch, as the data loader gave it.
            outputs: What the step returned.
        """
        if self._training is not None:
            self._training.progress.end_step()
        super().after_train_iter(runner, batch_idx, data_batch, outputs)
        if self._training is not None:
            self._training.redraw_if_due()

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        """Record validation's metrics.

        Args:
            runner: MMEngine's runner.
            metrics: The evaluator's results.
        """
        super().after_val_epoch(runner, metrics)
        if self._training is not None:
            self._training.progress.validated(metrics or {})

    def after_run(self, runner: Runner) -> None:
        """Write the report.

        Args:
            runner: MMEngine's runner.
        """
        training, self._training = self._training, None
        if training is not None:
            training.progress.flush()
            training.patches.close()
        if _reporting(runner)[-1:] == [self] and _draws(runner):
            barrier()  # The other ranks' records are complete after this.
            _draw(runner)


def report_before_stopping(runner: Runner) -> None:
    """For a run that ends with an error, after which MMEngine calls no hook."""
    for hook in _reporting(runner):
        if hook._training is not None:
            hook._training.progress.flush()
    if _draws(runner):
        _draw(runner, NOTICE)  # No summary follows an error.


class _Training:
    """What is kept from a training run's first iteration to its end."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.progress, self.patches = runner, Progress(runner), ExitStack()
        self._run: Run | None = None
        self._due = time.monotonic() + REDRAW_SECONDS
        if isinstance(runner.train_loop, IterBasedTrainLoop):
            for hook in runner.hooks:
                if isinstance(hook, LoggerHook):
                    self.patches.push(patch("metric_step", hook, log_metric_by_epoch=False))

    def redraw_if_due(self) -> None:
        runner = self.runner
        if time.monotonic() < self._due or runner.rank or not _draws(runner):
            return
        # Late, since matplotlib is slow to import.
        from ..report.page import render
        from ..report.run import read_run
        from ..report.writing import PAGE, save_page

        start, going = time.monotonic(), f"{runner.iter + 1:,} of {runner.max_iters:,}"
        try:
            self.progress.flush()
            if self._run is None:
                self._run = read_run(Path(runner.log_dir))
            else:
                self._run.read_new_lines()
            save_page(render([self._run], going=going), Path(runner.log_dir, PAGE))
        except Exception as error:  # No fault of the page is worth the rest of a training run.
            self._run = None
            runner.logger.warning(f"The report was not redrawn at iteration {going}: {error}")
        now = time.monotonic()
        self._due = now + max(REDRAW_SECONDS, (now - start) / REDRAW_SHARE)


def _reporting(runner: Runner) -> list[ReportingHook]:
    return [hook for hook in runner.hooks if isinstance(hook, ReportingHook)]


def _draws(runner: Runner) -> bool:
    return any(hook.draws_report for hook in _reporting(runner))


def _draw(runner: Runner, extra: dict[str, bool] | None = None) -> None:
    folder = Path(runner.log_dir)
    if runner.rank or not any(folder.glob("*.jsonl")):
        return
    from ..report import write_report

    try:
        runner.logger.info(f"The hooks' report is {write_report([folder])}", extra=extra)
    except (OSError, UserError) as error:
        runner.logger.warning(f"No report was written: {error}. Try `mmext report {folder}`.")

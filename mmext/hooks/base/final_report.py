"""Writing ``op_report.html`` when a run ends, or when a hook stops it."""

from pathlib import Path

from mmengine.dist import barrier
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.utils import UserError


def report_at_end(hook: Hook, runner: Runner) -> None:
    """For ``after_run``. Of the hooks with ``draws_report``, the last one draws the page."""
    reporting = [other for other in runner.hooks if getattr(other, "draws_report", False)]
    if reporting and reporting[-1] is hook:
        barrier()  # The other ranks' records are complete after this.
        _draw(runner)


def report_before_stopping(runner: Runner) -> None:
    """For a hook that is about to raise, after which MMEngine calls no hook."""
    if any(getattr(hook, "draws_report", False) for hook in runner.hooks):
        _draw(runner)


def _draw(runner: Runner) -> None:
    folder = Path(runner.log_dir)
    if runner.rank or not any(folder.glob("*.jsonl")):
        return
    from ..report import write_report  # Late, since matplotlib is slow to import.

    try:
        runner.logger.info(f"The hooks' report is {write_report([folder])}")
    except (OSError, UserError) as error:
        runner.logger.warning(f"No report was written: {error}. Try `mmext report {folder}`.")

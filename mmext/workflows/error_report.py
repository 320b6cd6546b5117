"""When a test gets its error report, and what the log says when it cannot."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.runner import Runner

from mmext.datasets import LoadImage
from mmext.datasets.transforms.loading import image_loaders
from mmext.evaluation import DOTAMetric
from mmext.evaluation.analysis import check_score_threshold
from mmext.utils import UserError
from mmext.utils.files import PathLike, make_writable_folder
from mmext.utils.progress import NOTICE


def check_error_settings(wanted: bool, folder: PathLike | None, score_thr: float | None) -> None:
    """Raise :class:`UserError` now for what would fail after the test."""
    if not wanted and (folder is not None or score_thr is not None):
        raise UserError(
            "--no-errors turns off the report that --errors-dir and --errors-score-thr are for. "
            "Leave out one or the other."
        )
    check_score_threshold(score_thr)
    if folder is not None:
        make_writable_folder(folder, "the error report's folder", "--errors-dir")


@contextmanager
def reporting_errors(
    runner: Runner, folder: PathLike | None, score_thr: float | None
) -> Iterator[None]:
    """Report on the test that runs in this block. A report that fails costs the test nothing."""
    metrics = getattr(runner.test_evaluator, "metrics", [])
    metric = next((m for m in metrics if isinstance(m, DOTAMetric) and not m.format_only), None)
    asked = folder is not None or score_thr is not None
    if metric is None:
        reason = "test_evaluator has no mmext.DOTAMetric, or only one with format_only"
        if asked:
            raise UserError(f"There can be no error report: {reason}. Add one that scores.")
        yield
        runner.logger.info(f"There is no error report: {reason}.")
        return

    metric.keep_scored = True
    yield
    if not is_main_process():
        return
    if not metric.scored:
        say = runner.logger.warning if asked else runner.logger.info
        say("There is no error report: the test set has no labels.")
        return
    target = Path(runner.log_dir, "errors") if folder is None else Path(folder).absolute()
    try:
        # Only one process draws, so only that one imports the plotting.
        from mmext.evaluation.error_report.writer import write_error_report

        loader = _image_loader(runner.test_dataloader.dataset)
        file = runner.cfg.get("load_from") or runner.cfg.model.get("path")
        title = Path(file or runner.experiment_name).name
        summary = write_error_report(metric, target, score_thr, loader, title)
        runner.logger.info(summary, extra=NOTICE)
    except Exception as error:
        runner.logger.warning(
            f"The error report could not be written to {target}: {error}. The metrics stand. "
            "--errors-dir moves the report, and --no-errors turns it off.",
            exc_info=not isinstance(error, OSError | UserError),
        )


def _image_loader(dataset: Any) -> LoadImage:
    """Find the test's own step, which knows the range of a deep image's values."""
    return next(iter(image_loaders(dataset)), LoadImage())

"""The hook that checks whether a detector is learning."""

import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from mmengine.hooks import IterTimerHook
from mmengine.runner import Runner

from mmext.engine.dist import first_message
from mmext.engine.eval_context import random_state_kept
from mmext.registry import HOOKS
from mmext.utils import UserError
from mmext.utils.arguments import Arguments

from ..base.journal import Event, Journal
from ..base.order import warn_if_misplaced
from ..base.reporting_hook import ReportingHook, report_before_stopping

if TYPE_CHECKING:
    from .checks import ModelChecks

# The assigners are also judged this early, since wrong anchors need no training to show.
_FIRST_LOOK = 20
# The message hub puts this entry in checkpoints, and restores it only on resuming.
_MEMORY = "mmext_model_accuracy"
# These never stop a run, which may still be worth finishing.
_ONLY_WARNINGS = ("check_error", "class_not_learning", "wrong_strides")
_SCALARS = {
    "mAP": "sample_mAP",
    "recall": "sample_recall",
    "positives_per_object": "positives_per_object",
    "objects_without_positives": "objects_without_positives",
}


class ModelAccuracyError(UserError):
    """The model is not learning, under ``on_failure='raise'``."""


@HOOKS.register_module()
class ModelAccuracyHook(ReportingHook):
    """Scores a few fixed images during training, and counts each object's positive anchors.

    It writes ``model_accuracy.jsonl``, with figures by class and by size. When objects get no
    positives, a class lags, or accuracy stays at zero or collapses, it warns with the likely cause,
    and adds that to ``events.jsonl``. The ranks share the images and pool their counts, and rank 0
    writes for all.

    Args:
        interval: Score after every this many iterations, and after the last.
        images: The size of the sample. It comes from the validation set, or without one from the
            training set, with no augmentation.
        patience: The iterations for which accuracy may be zero. By default a tenth of the run, and
            at least 500 steps of the optimiser.
        max_unmatched: The share of objects that an assigner may leave without a positive.
        on_failure: ``'warn'`` logs a warning. ``'raise'`` also stops the run, on all ranks, with a
            :class:`ModelAccuracyError`.
        report: Write ``op_report.html`` when the run ends.

    Example:
        >>> from mmengine.registry import HOOKS
        >>> custom_hooks = [dict(type="mmext.ModelAccuracyHook", interval=500)]
        >>> type(HOOKS.build(custom_hooks[0])).__name__
        'ModelAccuracyHook'
    """

    priority = "NORMAL"

    _journal: Journal
    _checks: "ModelChecks"

    def __init__(
        self,
        *,
        interval: int = 250,
        images: int = 8,
        patience: int | None = None,
        max_unmatched: float = 0.5,
        on_failure: str = "warn",
        report: bool = True,
    ) -> None:
        valid = Arguments(self)
        self.interval = valid.integer("interval", interval)
        self.images = valid.integer("images", images)
        self.patience = None if patience is None else valid.integer("patience", patience)
        self.max_unmatched = valid.number("max_unmatched", max_unmatched, 0, 1)
        self.on_failure = valid.choice("on_failure", on_failure, "warn", "raise")
        self.draws_report = valid.boolean("report", report)
        self._first_look = _FIRST_LOOK

    def before_train(self, runner: Runner) -> None:
        """Choose the sample images, and start counting positives.

        Args:
            runner: MMEngine's runner.
        """
        warn_if_misplaced(self, runner)
        self._journal = Journal(runner)
        self._first_look = runner.iter + _FIRST_LOOK
        with random_state_kept():
            # This imports MMDetection, which the operator hooks do without.
            from .checks import ModelChecks

            self._checks = ModelChecks(
                runner,
                images=self.images,
                patience=self.patience or _default_patience(runner),
                max_unmatched=self.max_unmatched,
                memory=runner.message_hub.get_info(_MEMORY) if runner.iter else None,
            )

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        """Start this step's count of positives.

        Args:
            runner: MMEngine's runner.
            batch_idx: The index of the batch.
            data_batch: The batch, as the data loader gave it.
        """
        self._journal.move_to("train", batch_idx)
        self._checks.begin_step(data_batch)
        super().before_train_iter(runner, batch_idx, data_batch)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        """Score the sample if that is due, and report what is wrong.

        Args:
            runner: MMEngine's runner.
            batch_idx: The index of the batch.
            data_batch: The batch, as the data loader gave it.
            outputs: What the step returned.
        """
        self._checks.end_step()
        super().after_train_iter(runner, batch_idx, data_batch, outputs)
        iteration = runner.iter + 1
        scoring = iteration % self.interval == 0 or iteration == runner.max_iters
        if not scoring and iteration != self._first_look:
            return
        start = time.time()
        with random_state_kept():
            findings = self._checks.judge_positives()
            if scoring:
                record, more = self._checks.judge_accuracy()
                findings += more
                self._publish(runner, {**record, "ms": round((time.time() - start) * 1e3, 1)})
        self._report(runner, findings)
        for hook in runner.hooks:
            if isinstance(hook, IterTimerHook):
                # It would count this as the next iteration's data_time.
                hook.t += time.time() - start

    def _publish(self, runner: Runner, record: dict[str, Any]) -> None:
        runner.message_hub.update_info(_MEMORY, asdict(self._checks.trend))
        metrics = record["metrics"]
        known = {key: metrics[key] for key in _SCALARS if metrics[key] is not None}
        for key, value in known.items():
            self._journal.scalar(f"train/{_SCALARS[key]}", value)
        if runner.rank == 0:
            self._journal.write("model_accuracy", [record])
        if known:
            values = ", ".join(f"{key} {value:.3f}" for key, value in known.items())
            runner.logger.info(f"Model check at train iteration {runner.iter + 1}: {values}")

    def _report(self, runner: Runner, findings: list[Event]) -> None:
        if runner.rank == 0:
            for finding in findings:
                log = not self._checks.is_in_log(finding)
                self._journal.event(finding.kind, finding.message, log=log, **finding.fields)
        failures = [finding for finding in findings if finding.kind not in _ONLY_WARNINGS]
        if not failures or self.on_failure != "raise":
            return
        message = None
        if runner.rank == 0:
            stop = "ModelAccuracyHook stopped the run. To go on, set its on_failure='warn'."
            self._journal.event("stopped", stop, cause=failures[0].kind)
            report_before_stopping(runner)
            message = f"{failures[0].message} {stop}"
        # The other ranks wait here, or the launcher could end rank 0 before it has written.
        raise ModelAccuracyError(first_message(message))


def _default_patience(runner: Runner) -> int:
    accumulated = getattr(runner.optim_wrapper, "_accumulative_counts", 1)
    return max(runner.max_iters // 10, 500 * accumulated)

"""The hook that checks the operators' results, and finds where a NaN came from."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from mmengine.dist import barrier
from mmengine.runner import Runner
from torch.utils._python_dispatch import _disable_current_modes

from mmext.compat.mmcv_watch import mmcv_specs
from mmext.engine.dist import first_message, on_any_rank, unwrapped
from mmext.ops.runtime.observers import OpCall
from mmext.ops.runtime.registry import known_specs
from mmext.registry import HOOKS
from mmext.utils import UserError
from mmext.utils.arguments import Arguments

from ..base.compiled import has_compiled_part
from ..base.optimizers import each_wrapper, scales_loss
from ..base.overhead import hook_overhead
from ..base.reporting_hook import report_before_stopping
from ..base.sampling_hook import SamplingHook
from ..base.watched_step import WatchedStep
from ..nan.finite_guard import FiniteGuard, NonFiniteStep
from ..nan.origin import Replayer
from ..nan.tracer import all_finite
from ..records import Site
from .call_checks import CallChecks
from .call_sampler import CallSampler
from .failed_calls import FailedCalls
from .fallback import Fallback, StepRescue
from .layer_updates import PATIENCE, LayerUpdates, warn_of_layers_left_out
from .torch_calls import TorchCalls


class OpAccuracyError(UserError):
    """Under ``on_failure='raise'``, an operator was wrong, or a step was not finite."""


@HOOKS.register_module()
class OpAccuracyHook(SamplingHook):
    """Reruns sampled operator calls through their references, on the tensors of the real run.

    It writes ``op_accuracy.jsonl``, adds each failure to ``events.jsonl``, and logs :meth:`table`
    when the run ends. The first iteration of each phase is always checked. When the loss or a
    gradient of any training step is not finite, it replays that batch and names the origin.

    More rarely it checks torch's own convolutions, matrix products, norms and softmaxes, and writes
    each layer's gradient and update size to ``layer_updates.jsonl``.

    Args:
        interval: Check one iteration in this many.
        max_calls: The most calls to check in such an iteration, for each operator and direction.
        on_failure: ``'warn'`` logs a warning. ``'raise'`` also stops the run with an
            :class:`OpAccuracyError`, before a checkpoint is saved, and for a step that is not
            finite before the optimiser. ``'fallback'`` goes on with the failed kernel's reference.
        thresholds: The error to allow, by operator name, in place of the one that the operator and
            the data type give. It holds for both directions.
        check_finite: Look at the loss and the gradients of every training step.
        max_saved_mb: The disk space for failed calls, which ``mmext replay`` reruns.
        report: Write ``op_report.html`` when the run ends.
        torch_interval: Also check torch's operators, once in each layer, in the first checked
            iteration of each phase and then after this many; 0 for never.
        update_interval: Measure the layers' gradients and updates at one update in this many, and
            warn of those that do not learn; 0 for never.

    Example:
        >>> from mmengine.registry import HOOKS
        >>> custom_hooks = [dict(type="mmext.OpAccuracyHook", on_failure="raise")]
        >>> type(HOOKS.build(custom_hooks[0])).__name__
        'OpAccuracyHook'
    """

    priority = "HIGH"

    def __init__(
        self,
        *,
        interval: int = 50,
        max_calls: int = 2,
        on_failure: str = "warn",
        thresholds: Mapping[str, float] | None = None,
        check_finite: bool = True,
        max_saved_mb: float = 200,
        report: bool = True,
        torch_interval: int = 2000,
        update_interval: int = 200,
    ) -> None:
        super().__init__(interval, 0, report)
        valid = Arguments(self)
        self.max_calls = valid.integer("max_calls", max_calls)
        self.on_failure = valid.choice("on_failure", on_failure, "fallback", "warn", "raise")
        if not isinstance(thresholds, Mapping | None):
            raise UserError(
                "OpAccuracyHook: thresholds must map operator names to numbers, as in "
                f"dict(deform_conv2d=1e-4), but got {thresholds!r}."
            )
        self.thresholds = {
            name: valid.number(f"the threshold of {name}", value)
            for name, value in (thresholds or {}).items()
        }
        self.check_finite = valid.boolean("check_finite", check_finite)
        self.max_saved_mb = valid.number("max_saved_mb", max_saved_mb)
        self.torch_interval = valid.integer("torch_interval", torch_interval, least=0)
        self.update_interval = valid.integer("update_interval", update_interval, least=0)
        self._torch_due: dict[str, int] = {}
        self._torch_checked: set[tuple[str | None, ...]] | None = None  # In this step.
        self._updates: list[LayerUpdates] = []
        self._samplers: dict[str, CallSampler] = {}
        self._sampler = CallSampler(self.max_calls)
        self._checks: CallChecks
        self._fallback = Fallback()
        self._guard: FiniteGuard | None = None
        self._rescue: StepRescue | None = None
        self._scaled = False
        self._failure: str | None = None  # Not yet sent to the other ranks.

    def table(self) -> str:
        """Summarise the checks so far.

        Returns:
            A text table of each operator's checks and failures, with the errors of its worst call.
        """
        return self._checks.table() if self._runner else "No operator call was checked."

    def before_train(self, runner: Runner) -> None:
        """Start checking the loss and the gradients for NaN and infinity, and the updates.

        Args:
            runner: MMEngine's runner.
        """
        model, wrappers = unwrapped(runner.model), each_wrapper(runner.optim_wrapper)
        self._scaled = any(map(scales_loss, wrappers))
        if self.update_interval and not self._updates:
            self._updates = [
                LayerUpdates(model, wrapper, self.update_interval, self._journal, self._patches)
                for wrapper in wrappers
            ]
        if not self.check_finite or self._guard is not None:
            return
        replayer = Replayer(model, runner.optim_wrapper, self._fallback, self._checks.examine)
        self._guard = FiniteGuard(
            replayer, self._journal, lambda found: self._found(runner, found), self._patches
        )
        if self.on_failure == "fallback":
            self._rescue = StepRescue(model, runner.optim_wrapper)

    def after_train(self, runner: Runner) -> None:
        """Warn if no step could be checked for NaN.

        Args:
            runner: MMEngine's runner.
        """
        if self._guard is not None and self._seen["train"] and not self._guard.checks:
            runner.logger.warning(
                "OpAccuracyHook never looked for a NaN, since train_step calls neither "
                "update_params nor backward of its optim_wrapper. Call one of them."
            )

    def after_run(self, runner: Runner) -> None:
        """Log :meth:`table`, and write the report.

        Args:
            runner: MMEngine's runner.
        """
        runner.logger.info(self.table())
        self._guard, self._rescue, self._updates = None, None, []
        super().after_run(runner)

    def _setup(self, runner: Runner) -> None:
        # Not in __init__: a user's operator may be registered as late as the model is built.
        if self.thresholds:
            _require_operators(self.thresholds)
        self._guard, self._rescue, self._updates = None, None, []
        saved = FailedCalls(runner.log_dir, self.max_saved_mb, runner.rank, runner.world_size)
        fallback = self._fallback if self.on_failure == "fallback" else None
        self._checks = CallChecks(self._journal, self.thresholds, saved, fallback)

    def _before_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, mode: str = "train"
    ) -> None:
        self._torch_checked = None
        super()._before_iter(runner, batch_idx, data_batch, mode)
        step = self._step
        if self._fallback.kernels and step is None:
            step = WatchedStep.attach(runner.model, mode, self._fall_back)
        checks_torch = self._torch_checked is not None
        if step and (
            checks_torch or any(op.startswith("aten.") for op, _ in self._fallback.kernels)
        ):
            on_sum = self._checks.note_noise if checks_torch else None
            step.contexts.append(TorchCalls(unwrapped(runner.model), self._watch_torch, on_sum))
        if mode == "train" and self._updates and self._seen[mode] == PATIENCE:
            wrappers = each_wrapper(runner.optim_wrapper)
            warn_of_layers_left_out(unwrapped(runner.model), wrappers, self._journal)
        if mode == "train" and self._guard is not None:
            self._guard.keep(data_batch)
            if self._rescue is not None:
                self._rescue.keep()

    def _after_iter(
        self,
        runner: Runner,
        batch_idx: int,
        data_batch: Any = None,
        outputs: Any = None,
        mode: str = "train",
    ) -> None:
        if self._guard is not None:
            self._guard.release()
        super()._after_iter(runner, batch_idx, data_batch, outputs, mode)
        self._checks.report(runner.logger)  # Checks made in an overflow's replay.

    def _begin_sample(self, runner: Runner, phase: str, step: WatchedStep) -> None:
        self._sampler = self._samplers.setdefault(phase, CallSampler(self.max_calls))
        self._sampler.next_step()
        if self.torch_interval and self._seen[phase] >= self._torch_due.get(phase, 0):
            first = not self._torch_due
            self._torch_due[phase] = self._seen[phase] + self.torch_interval
            # A compiler fuses these operators, and some releases of torch would run it eagerly.
            if not (runner.cfg.get("compile") or has_compiled_part(runner.model)):
                self._torch_checked = set()
            elif first:
                runner.logger.info(
                    "OpAccuracyHook does not check torch's own operators in a compiled model."
                )

    def _watch(self, call: OpCall, site: Site) -> None:
        # This cannot wait for the end of the step, by when outputs and weights have been changed
        # in place.
        if self._checks.can_check(call) and self._sampler.takes((site.op, site.direction)):
            self._check(call, site)
        self._fallback(call)

    def _watch_torch(self, call: OpCall, site: Site) -> None:
        checked, key = self._torch_checked, (site.op, site.direction, site.layer)
        if checked is not None and key not in checked and self._checks.can_check(call):
            checked.add(key)
            self._no_call_seen = False
            self._check(call, site)
            self._checks.check_precision(call, site)
        self._fallback(call)

    def _check(self, call: OpCall, site: Site) -> None:
        with hook_overhead(waits_for_gpu=True), _disable_current_modes():
            if not self._may_have_overflowed(call):
                self._checks.check(call, site)

    def _may_have_overflowed(self, call: OpCall) -> bool:
        """Under a loss scaler, kernel and reference need not overflow alike. The guard judges."""
        scaled = self._scaled and call.spec.direction == "backward"
        return scaled and not all_finite((call.args, call.outputs))

    def _fall_back(self, call: OpCall, site: Site) -> None:
        self._fallback(call)

    def _end_sample(self, runner: Runner, phase: str, step_ms: float) -> None:
        failure = self._checks.report(runner.logger)
        self._failure = self._failure or failure
        # Only in training are all ranks sure to make the same number of iterations.
        if phase == "train" or runner.world_size == 1:
            self._stop_if_failed(runner)

    def _after_epoch(self, runner: Runner, mode: str = "train") -> None:
        if mode != "train":
            self._stop_if_failed(runner)

    def _stop_if_failed(self, runner: Runner) -> None:
        """A collective: every rank must call it."""
        own, self._failure = self._failure, None
        if self.on_failure == "raise" and (failure := first_message(own)):
            self._stop(runner, failure, ", or allow more error in its thresholds")

    def _found(self, runner: Runner, finding: NonFiniteStep) -> None:
        """A collective: every rank calls it in the same step, before the optimiser."""
        fell_back = self._checks.fell_back
        self._journal.event("not_finite", finding.message, **finding.fields)
        failure = self._checks.report(runner.logger)
        if self.on_failure == "raise":
            failure = first_message(failure)
            self._stop(runner, f"{finding.message} {failure}" if failure else finding.message)
        if self._guard and self._rescue and on_any_rank(fell_back):
            self._rescue.drop_step()
            self._guard.expect_recovery()
            message = f"The gradients of {self._journal.when} are dropped, to spare the weights."
            self._journal.event("fallback", message)

    def _stop(self, runner: Runner, failure: str, remedy: str = "") -> NoReturn:
        report_before_stopping(runner)
        barrier()  # A launcher ends all ranks when one exits, and rank 0 may still be drawing.
        raise OpAccuracyError(
            f"{failure}\nevents.jsonl in the log folder has each failure. To go on, set "
            f"OpAccuracyHook's on_failure to 'warn' or 'fallback'{remedy}."
        )


def _require_operators(names: Iterable[str]) -> None:
    known = sorted({spec.name for spec in (*known_specs(), *mmcv_specs().values())})
    for name in names:
        if name not in known:
            raise UserError(
                f"OpAccuracyHook: thresholds names {name!r}, which is not an operator. "
                f"The operators are {', '.join(known)}."
            )

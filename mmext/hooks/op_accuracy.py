"""The hook that checks the operators' results."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mmengine.dist import all_gather_object
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner
from torch import Tensor

from mmext.compat.mmcv_watch import mmcv_specs
from mmext.ops.accuracy import Comparison, check, severity
from mmext.ops.observers import OpCall
from mmext.ops.spec import no_reference, registered_ops
from mmext.registry import HOOKS
from mmext.utils import UserError, format_table

from .records import Site
from .sampling_hook import SamplingHook

_Kernel = tuple[str, str]  # An operator's name and a direction.


class OpAccuracyError(UserError):
    """An operator disagreed with its reference, under ``on_failure='raise'``."""


class _Rotation:
    """Chooses a few of each kernel's calls in a step, and other ones in the next step.

    A step makes its calls in much the same order each time, so the choices are spread evenly over
    the last step's count and move on by one. That reaches every layer and every pyramid level.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._round = 0
        self._calls: Counter[_Kernel] = Counter()
        self._chosen: dict[_Kernel, set[int]] = {}

    def next_step(self) -> None:
        self._chosen = {
            kernel: {(self._round + k * count // self._limit) % count for k in range(self._limit)}
            for kernel, count in self._calls.items()
            if count > self._limit
        }
        self._calls.clear()
        self._round += 1

    def takes(self, kernel: _Kernel) -> bool:
        index = self._calls[kernel]
        self._calls[kernel] += 1
        return index in self._chosen.get(kernel, range(self._limit))


@dataclass
class _Tally:
    """One kernel's checks over the run."""

    checks: int = 0
    failures: int = 0
    worst: Comparison | None = None

    def add(self, result: Comparison) -> None:
        self.checks += 1
        self.failures += not result.passed
        self.worst = result if self.worst is None else max(self.worst, result, key=severity)


@HOOKS.register_module()
class OpAccuracyHook(SamplingHook):
    """Reruns sampled operator calls through their references, on the tensors of the real run.

    It writes ``op_accuracy.jsonl``, adds each failure to ``events.jsonl``, and logs :meth:`table`
    when the run ends. The first iteration of each phase is always checked. A checked call whose
    output is not finite gets a warning and an event, once per phase, even if its reference agrees.

    Args:
        interval: Check one iteration in this many.
        max_calls: The most calls to check in such an iteration, for each operator and direction.
        on_failure: ``'warn'`` logs a warning. ``'raise'`` also stops the run with an
            :class:`OpAccuracyError` after that iteration, before a checkpoint is saved.
        thresholds: The error to allow, by operator name, in place of the one that the operator
            and the data type give. It holds for both directions.
    """

    priority = "HIGH"

    def __init__(
        self,
        *,
        interval: int = 50,
        max_calls: int = 2,
        on_failure: str = "warn",
        thresholds: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(interval, warmup=0)
        self.max_calls = self._whole_number("max_calls", max_calls, least=1)
        if on_failure not in ("warn", "raise"):
            raise UserError(
                f"OpAccuracyHook: on_failure must be 'warn' or 'raise', but got {on_failure!r}."
            )
        self.on_failure = on_failure
        self.thresholds = _valid_thresholds({} if thresholds is None else thresholds)
        self._rotations: dict[str, _Rotation] = {}
        self._rotation = _Rotation(self.max_calls)
        self._results: list[tuple[Site, Comparison]] = []
        self._unchecked: list[tuple[Site, str]] = []
        self._not_finite: list[tuple[Site, bool]] = []  # With whether the inputs were finite.
        self._not_finite_phases: set[str] = set()
        self._tallies: defaultdict[_Kernel, _Tally] = defaultdict(_Tally)
        self._seed = 0

    def table(self) -> str:
        """Each operator's checks and failures so far, with the measures of its worst call."""
        rows = [
            [*kernel, str(tally.checks), str(tally.failures), *_measures(tally.worst).values()]
            for kernel, tally in sorted(self._tallies.items())
            if tally.worst is not None
        ]
        if not rows:
            return "No operator call was checked."
        header = ["operator", "direction", "checks", "failed", "diff1", "diff2", "diff3", "diff4"]
        title = "Operators against their references, with the worst call of each:"
        return f"{title}\n{format_table(header, rows, labels=2)}"

    def before_run(self, runner: Runner) -> None:
        if not self.thresholds:
            return
        # Not in __init__: a user's operator may be registered as late as the model is built.
        known = sorted({spec.name for spec in (*registered_ops(), *mmcv_specs().values())})
        unknown = [name for name in self.thresholds if name not in known]
        if unknown:
            raise UserError(
                f"OpAccuracyHook: thresholds names {unknown[0]!r}, which is not an operator. "
                f"The operators are {', '.join(known)}."
            )

    def after_run(self, runner: Runner) -> None:
        runner.logger.info(self.table())

    def _begin_sample(self, phase: str) -> None:
        self._results.clear()
        self._unchecked.clear()
        self._not_finite.clear()
        self._rotation = self._rotations.setdefault(phase, _Rotation(self.max_calls))
        self._rotation.next_step()

    def _watch(self, call: OpCall, site: Site) -> None:
        if call.spec.reference is no_reference or not self._rotation.takes(
            (site.op, site.direction)
        ):
            return
        self._seed += 1
        threshold = self.thresholds.get(site.op)
        # This cannot wait for the end of the step, by when outputs and weights have been changed
        # in place.
        try:
            if not _all_finite(call.outputs):
                self._not_finite.append((site, _all_finite(call.args)))
            result = check(call.spec, call.args, call.outputs, seed=self._seed, threshold=threshold)
        except Exception as error:  # A reference that runs out of memory must not end training.
            self._unchecked.append((site, f"{type(error).__name__}: {error}"))
        else:
            self._results.append((site, result))

    def _end_sample(self, runner: Runner, phase: str, step_ms: float) -> None:
        records = [{**site._asdict(), **result._asdict()} for site, result in self._results]
        self._write(runner, "op_accuracy", records)
        for site, result in self._results:
            self._tallies[site.op, site.direction].add(result)
        if phase == "train" and _scales_loss(runner.optim_wrapper):
            # A loss scaler finds its scale by letting gradients overflow.
            self._not_finite = [item for item in self._not_finite if item[0].direction == "forward"]
        self._log_summary(runner, phase)
        self._report_not_finite(runner, phase)

        for site, reason in self._unchecked:
            message = f"{self._place(runner, site)} could not be checked: {reason}"
            self._report(runner, "check_error", message, site._asdict())
        failures = []
        for (site, result), record in zip(self._results, records, strict=True):
            if not result.passed:
                failures.append(
                    f"{self._place(runner, site)} disagrees with its reference: "
                    f"{_describe(result)}, against a threshold of {result.threshold:g}."
                )
                self._report(runner, "op_mismatch", failures[-1], record)
        if self.on_failure == "raise":
            self._stop_on(failures, phase)

    def _log_summary(self, runner: Runner, phase: str) -> None:
        if not self._results:
            return
        site, worst = max(self._results, key=lambda item: severity(item[1]))
        passed = sum(result.passed for _, result in self._results)
        count = len(self._not_finite)
        caveat = f", but {count} gave values that are not finite" if count else ""
        runner.logger.info(
            f"Operator check at {phase} iteration {self._position['iter']}: {passed} of "
            f"{len(self._results)} calls passed{caveat}. Worst is {site.op} {site.direction}: "
            f"{_describe(worst)}"
        )
        failures = sum(tally.failures for tally in self._tallies.values())
        runner.message_hub.update_scalar(f"{phase}/op_failures", failures)

    def _report_not_finite(self, runner: Runner, phase: str) -> None:
        if not self._not_finite or phase in self._not_finite_phases:
            return
        self._not_finite_phases.add(phase)
        site, inputs_finite = self._not_finite[0]
        origin = (
            "Its inputs were finite, so they arose in this call."
            if inputs_finite
            else "Its inputs were already not finite, so the cause lies earlier. If training has "
            "diverged, lower the learning rate or clip the gradients."
        )
        message = f"{self._place(runner, site)} gave values that are not finite. {origin}"
        fields = {**site._asdict(), "inputs_finite": inputs_finite}
        self._report(runner, "not_finite", message, fields)

    def _place(self, runner: Runner, site: Site) -> str:
        layer = f" in {site.layer}" if site.layer else ""
        rank = f" on rank {runner.rank}" if runner.world_size > 1 else ""
        when = f"{self._position['phase']} iteration {self._position['iter']}{rank}"
        return f"{site.op} {site.direction}{layer} ({site.dtype}, {site.device}, {when})"

    def _report(self, runner: Runner, kind: str, message: str, fields: Mapping[str, Any]) -> None:
        self._write(runner, "events", [{"kind": kind, "message": message, **fields}])
        # MMEngine shows only errors from the ranks above 0.
        runner.logger.log(logging.ERROR if runner.rank else logging.WARNING, message)

    def _stop_on(self, failures: list[str], phase: str) -> None:
        # Only in training are all ranks sure to make the same number of iterations.
        if phase == "train":
            failures = [message for rank in all_gather_object(failures) for message in rank]
        if failures:
            raise OpAccuracyError(
                f"{failures[0]} events.jsonl in the log folder has each failure. To go on, set "
                "OpAccuracyHook's on_failure='warn', or allow more error in its thresholds."
            )


def _all_finite(values: Iterable[Any]) -> bool:
    return all(bool(value.isfinite().all()) for value in values if isinstance(value, Tensor))


def _scales_loss(wrapper: Any) -> bool:
    if isinstance(wrapper, OptimWrapperDict):
        return any(_scales_loss(inner) for inner in wrapper.values())
    scaler = getattr(wrapper, "loss_scaler", None)
    return scaler is not None and bool(scaler.is_enabled())


def _valid_thresholds(thresholds: Any) -> dict[str, float]:
    if not isinstance(thresholds, Mapping):
        raise UserError(
            "OpAccuracyHook: thresholds must map operator names to numbers, as in "
            f"dict(deform_conv2d=1e-4), but got {thresholds!r}."
        )
    for name, value in thresholds.items():
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not 0 <= value < math.inf
        ):
            raise UserError(
                f"OpAccuracyHook: the threshold of {name} must be a finite number of 0 or more, "
                f"but got {value!r}."
            )
    return {name: float(value) for name, value in thresholds.items()}


def _measures(result: Comparison) -> dict[str, str]:
    errors = {name: f"{getattr(result, name):.1e}" for name in ("diff1", "diff2", "diff3")}
    return {**errors, "diff4": f"{result.diff4:.2f}"}


def _describe(result: Comparison) -> str:
    return ", ".join(f"{name} {value}" for name, value in _measures(result).items())

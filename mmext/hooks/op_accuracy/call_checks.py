"""Checking single operator calls, and collecting the results."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from mmext.ops.runtime.accuracy import Comparison, check, severity
from mmext.ops.runtime.observers import OpCall
from mmext.ops.spec import no_reference
from mmext.utils import format_table

from ..base.journal import Event, Journal
from ..nan.tracer import all_finite
from ..records import Site
from .call_sampler import Kernel
from .failed_calls import FailedCalls
from .fallback import Fallback
from .precision import LOST, is_half, noise_share

# A sample of a large call may miss its few values that are not finite.
_SAMPLES_OF_A_SUSPECT = 16


@dataclass
class _KernelStats:
    """One kernel's checks over the run."""

    checks: int = 0
    failures: int = 0
    worst: Comparison | None = None

    def add(self, result: Comparison) -> None:
        self.checks += 1
        self.failures += not result.passed
        self.worst = result if self.worst is None else max(self.worst, result, key=severity)


class CallChecks:
    """Checks calls while a step runs, and holds the findings until :meth:`report`.

    Args:
        fallback: Is given each kernel that fails, unless it is ``None``.
    """

    def __init__(
        self,
        journal: Journal,
        thresholds: Mapping[str, float],
        failed_calls: FailedCalls,
        fallback: Fallback | None,
    ) -> None:
        self._journal, self._thresholds = journal, thresholds
        self._failed_calls, self._fallback = failed_calls, fallback
        self._results: list[tuple[Site, Comparison]] = []
        self._events: list[Event] = []
        self._not_finite = 0  # Among the results.
        self._not_finite_phases: set[str] = set()
        self._tallies: defaultdict[Kernel, _KernelStats] = defaultdict(_KernelStats)
        self._seed = 0
        self._imprecise: set[str | None] = set()

    @property
    def fell_back(self) -> bool:
        """Whether a kernel was replaced by its reference since the last report."""
        return any(event.kind == "fallback" for event in self._events)

    def can_check(self, call: OpCall) -> bool:
        replaced = self._fallback is not None and self._fallback.replaces(call)
        return call.spec.reference is not no_reference and not replaced

    def check(self, call: OpCall, site: Site) -> None:
        self._note_not_finite(call, site)
        self._check(call, site, samples=1)

    def check_precision(self, call: OpCall, site: Site) -> None:
        """Warn if a forward call of torch's gives little but the rounding of its inputs."""
        if site.direction == "forward" and any(map(is_half, call.args)):
            with self._errors_noted(site):
                self.note_noise(site, noise_share(call, self._seed))

    def note_noise(self, site: Site, share: float) -> None:
        """Warn, once for a layer, if this share of a call's result is too much noise."""
        if share >= LOST and site.layer not in self._imprecise:
            self._imprecise.add(site.layer)
            message = (
                f"{self._place(site)} loses its precision: rounding its inputs to {site.dtype} "
                f"makes up about {share:.0%} of its result. Run that layer, and what makes its "
                "input, in float32 with autocast off, or train without mixed precision."
            )
            fields = {**site._asdict(), "noise": share}
            self._events.append(Event("precision_loss", message, fields))

    def examine(self, call: OpCall, site: Site) -> None:
        """Check more samples, since the call made a value that is not finite."""
        if self.can_check(call):
            self._check(call, site, samples=_SAMPLES_OF_A_SUSPECT if call.spec.shrink else 1)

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

    def report(self, logger: logging.Logger) -> str | None:
        """Write and log what the checks found since the last time. Return the first failure."""
        results, self._results = self._results, []
        events, self._events = self._events, []
        not_finite, self._not_finite = self._not_finite, 0
        if results:
            self._journal.write("op_accuracy", ({**s._asdict(), **r._asdict()} for s, r in results))
            for site, result in results:
                self._tallies[site.op, site.direction].add(result)
            site, worst = max(results, key=lambda item: severity(item[1]))
            passed = sum(result.passed for _, result in results)
            caveat = f", but {not_finite} gave values that are not finite" if not_finite else ""
            logger.info(
                f"Operator check at {self._journal.when}: {passed} of {len(results)} calls "
                f"passed{caveat}. Worst is {site.op} {site.direction}: {_describe(worst)}"
            )
            failures = sum(tally.failures for tally in self._tallies.values())
            self._journal.scalar(f"{self._journal.position['phase']}/op_failures", failures)
        for kind, message, fields in events:
            self._journal.event(kind, message, **fields)
        return next((event.message for event in events if event.kind == "op_mismatch"), None)

    def _place(self, site: Site) -> str:
        return f"{site.label} ({site.dtype}, {site.device}, {self._journal.when})"

    @contextmanager
    def _errors_noted(self, site: Site) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A reference that runs out of memory must not end training.
            message = f"{self._place(site)} could not be checked: {type(error).__name__}: {error}"
            self._events.append(Event("check_error", message, site._asdict()))

    def _check(self, call: OpCall, site: Site, *, samples: int) -> None:
        threshold, result = self._thresholds.get(site.op), None
        with self._errors_noted(site):
            for _ in range(samples):
                self._seed += 1
                result = check(
                    call.spec, call.args, call.outputs, seed=self._seed, threshold=threshold
                )
                if not result.passed:
                    break
        if result is None:
            return
        self._results.append((site, result))
        if result.passed:
            return
        file, note = self._failed_calls.save(
            call, site, self._place(site), seed=self._seed, threshold=threshold
        )
        message = (
            f"{self._place(site)} disagrees with its reference: {_describe(result)}, against a "
            f"threshold of {result.threshold:g}.{note}"
        )
        fields = {**site._asdict(), **result._asdict(), "replay": file}
        self._events.append(Event("op_mismatch", message, fields))
        if self._fallback is not None:
            self._fallback.kernels.add((site.op, site.direction))
            message = (
                f"From {self._journal.when} on, every call of {site.op} {site.direction} returns "
                "its reference's result, which is much slower."
            )
            self._events.append(Event("fallback", message, site._asdict()))

    def _note_not_finite(self, call: OpCall, site: Site) -> None:
        """Kernel and reference agree on NaN in a diverged model, so such a call passes."""
        # torch's operators are given masks of infinities, and pass them on.
        if site.op.startswith("aten.") or all_finite(call.outputs):
            return
        self._not_finite += 1
        phase = self._journal.position["phase"]
        # In training the guard says more, and knows of the loss scaler.
        if phase == "train" or phase in self._not_finite_phases:
            return
        self._not_finite_phases.add(phase)
        inputs_finite = all_finite(call.args)
        origin = (
            "Its inputs were finite, so they arose in this call."
            if inputs_finite
            else "Its inputs were already not finite, so the cause lies earlier. If training has "
            "diverged, lower the learning rate or clip the gradients."
        )
        message = f"{self._place(site)} gave values that are not finite. {origin}"
        fields = {**site._asdict(), "inputs_finite": inputs_finite}
        self._events.append(Event("not_finite", message, fields))


def _measures(result: Comparison) -> dict[str, str]:
    errors = {name: f"{getattr(result, name):.1e}" for name in ("diff1", "diff2", "diff3")}
    return {**errors, "diff4": f"{result.diff4:.2f}"}


def _describe(result: Comparison) -> str:
    return ", ".join(f"{name} {value}" for name, value in _measures(result).items())

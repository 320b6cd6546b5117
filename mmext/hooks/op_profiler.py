"""The hook that times the operators."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from mmengine.runner import Runner

from mmext.ops.observers import OpCall, Timer
from mmext.ops.spec import Cost
from mmext.registry import HOOKS
from mmext.utils import format_table

from .peaks import peak_bandwidth, peak_flops
from .records import Site
from .sampling_hook import SamplingHook


@dataclass
class _Totals:
    """Sums over sampled steps. The keys are an operator's name and a direction."""

    steps: int = 0
    step_ms: float = 0.0
    calls: defaultdict[tuple[str, str], int] = field(default_factory=lambda: defaultdict(int))
    ms: defaultdict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))

    def add(self, step_ms: float, records: list[dict[str, Any]]) -> None:
        self.steps += 1
        self.step_ms += step_ms
        for record in records:
            key = record["op"], record["direction"]
            self.calls[key] += record["calls"]
            self.ms[key] += record["ms"]


@HOOKS.register_module()
class OpProfilerHook(SamplingHook):
    """Times each operator by layer and direction, in training, validation and test.

    It writes ``op_profile.jsonl``, gives the logger each operator's milliseconds per iteration,
    and logs :meth:`table` when the run ends. Its CUDA timing has not run on a GPU.

    Args:
        interval: Time one iteration in this many.
        warmup: The number of iterations to skip at the start of each phase.
    """

    priority = "ABOVE_NORMAL"

    def __init__(self, *, interval: int = 10, warmup: int = 1) -> None:
        super().__init__(interval, warmup)
        self._calls: defaultdict[Site, list[tuple[Timer, Cost]]] = defaultdict(list)
        self._run: dict[str, _Totals] = {}
        self._unpublished: dict[str, _Totals] = {}
        self._published: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)

    def table(self, phase: str = "train") -> str:
        """Each operator's calls, time and share of the step, as means over the run so far.

        Args:
            phase: ``'train'``, ``'val'`` or ``'test'``.
        """
        totals = self._run.get(phase)
        if totals is None:
            return f"No {phase} iteration was timed (warmup={self.warmup})."

        def row(op: str, direction: str, calls: int | None, ms: float) -> list[str]:
            count = "" if calls is None else f"{calls / totals.steps:.1f}"
            return [op, direction, count, f"{ms / totals.steps:.2f}", f"{ms / totals.step_ms:.1%}"]

        slowest_first = sorted(totals.ms, key=lambda key: -totals.ms[key])
        rows = [row(*key, totals.calls[key], totals.ms[key]) for key in slowest_first]
        rows.append(row("rest of the step", "", None, totals.step_ms - sum(totals.ms.values())))
        rows.append(row("whole step", "", None, totals.step_ms))
        header = ["operator", "direction", "calls/iter", "ms/iter", "share"]
        title = f"Operator time in {phase}, over {totals.steps} sampled iteration(s):"
        return f"{title}\n{format_table(header, rows, labels=2)}"

    def after_run(self, runner: Runner) -> None:
        for phase in self._seen:
            runner.logger.info(self.table(phase))

    def _begin_sample(self, phase: str) -> None:
        self._calls.clear()

    def _watch(self, call: OpCall, site: Site) -> None:
        # No tensor is kept, and a CUDA timer is read only after the step.
        self._calls[site].append((call.timer, call.spec.cost(*call.args)))

    def _end_sample(self, runner: Runner, phase: str, step_ms: float) -> None:
        records = [_record(site, calls, step_ms) for site, calls in self._calls.items()]
        self._write(runner, "op_profile", records)
        for totals in (self._run, self._unpublished):
            totals.setdefault(phase, _Totals()).add(step_ms, records)
        if phase == "train":
            self._publish(runner, phase)

    def _after_epoch(self, runner: Runner, mode: str = "train") -> None:
        # The logger shows the scalars of validation and test once, beside the metrics.
        self._publish(runner, mode)

    def _publish(self, runner: Runner, phase: str) -> None:
        totals = self._unpublished.pop(phase, None)
        if totals is None:
            return
        # The hub repeats a scalar's last value, so an operator that was not called gets a zero.
        self._published[phase].update(totals.ms)
        for op, direction in sorted(
            self._published[phase], key=lambda k: (k[0], k[1] != "forward")
        ):
            name = f"{op}_ms" if direction == "forward" else f"{op}_backward_ms"
            mean = totals.ms[op, direction] / totals.steps
            runner.message_hub.update_scalar(f"{phase}/{name}", mean)


def _record(site: Site, calls: list[tuple[Timer, Cost]], step_ms: float) -> dict[str, Any]:
    ms = sum(timer.ms() for timer, _ in calls)
    moved = sum(cost.bytes for _, cost in calls)
    flops = sum(cost.flops for _, cost in calls)
    least_io = moved / peak_bandwidth(site.device, moved // len(calls)) if moved else 0.0
    least_compute = flops / peak_flops(site.device, site.dtype) if flops else 0.0
    return {
        **site._asdict(),
        "calls": len(calls),
        "ms": round(ms, 6),
        "bytes": moved,
        "flops": flops,
        "io_efficiency": _efficiency(least_io, ms),
        "compute_efficiency": _efficiency(least_compute, ms),
        "step_ms": round(step_ms, 3),
    }


def _efficiency(least_seconds: float, ms: float) -> float | None:
    # Two CUDA events with no kernel between them can carry the same time.
    return float(f"{least_seconds * 1e3 / ms:.4g}") if ms > 0 else None

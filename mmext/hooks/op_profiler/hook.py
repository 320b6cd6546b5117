"""The hook that times the operators."""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import ProfilerHook
from mmengine.runner import Runner

from mmext.ops.runtime.observers import OpCall
from mmext.ops.runtime.peaks import peak_bandwidth, peak_flops
from mmext.ops.runtime.timer import Timer
from mmext.ops.spec import Cost
from mmext.registry import HOOKS
from mmext.utils import UserError, format_table
from mmext.utils.arguments import Arguments

from ..base.overhead import hook_overhead
from ..base.sampling_hook import SamplingHook
from ..base.watched_step import WatchedStep
from ..breakdown import DATA, OPERATORS, Breakdown
from ..layer_tree import Layer
from ..records import Site
from .layer_profiler import LayerProfiler
from .step_times import DataClock, OptimizerClock
from .torch_times import TorchTimes, frames_compiled
from .verdict import Verdict


@dataclass
class _Totals:
    """Sums over sampled steps. The keys are an operator's name and a direction."""

    breakdown: Breakdown = field(default_factory=Breakdown)
    calls: defaultdict[tuple[str, str], int] = field(default_factory=lambda: defaultdict(int))
    ms: defaultdict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))

    def add(self, step: dict[str, Any], records: list[dict[str, Any]]) -> None:
        self.breakdown.add(step)
        for record in records:
            key = record["op"], record["direction"]
            self.calls[key] += record["calls"]
            self.ms[key] += record["ms"]


@HOOKS.register_module()
class OpProfilerHook(SamplingHook):
    """Times each layer and operator, and counts their memory, in training, validation and test.

    It writes ``op_profile.jsonl``, and the rest of each sampled iteration to
    ``step_profile.jsonl``, and on fewer iterations ``layer_profile.jsonl`` and
    ``memory_profile.jsonl``. It warns if memory grows steadily, and explains it if it runs out.
    It gives the logger each operator's milliseconds per iteration, and logs
    :meth:`table` when the run ends, with the time of each transform and the settings that would
    gain most. Its CUDA timing has not run on a GPU.

    Args:
        interval: Time one iteration in this many.
        warmup: The number of iterations to skip at the start of each phase.
        layer_interval: Profile layers and memory on the first timed iteration of each phase, and
            then at gaps that double up to this many iterations. 0 means never.
        torch_interval: Run torch.profiler too, for torch's own operators, on the first timed
            iteration of each phase and then after at least this many iterations. 0 means never.
        trace: Save the latest such iteration of each phase as ``op_trace.<phase>.json``.
        report: Write ``op_report.html`` when the run ends.

    Example:
        >>> from mmengine.registry import HOOKS
        >>> custom_hooks = [dict(type="mmext.OpProfilerHook", interval=20)]
        >>> type(HOOKS.build(custom_hooks[0])).__name__
        'OpProfilerHook'
    """

    priority = "ABOVE_NORMAL"

    def __init__(
        self,
        *,
        interval: int = 10,
        warmup: int = 1,
        layer_interval: int = 500,
        torch_interval: int = 1000,
        trace: bool = False,
        report: bool = True,
    ) -> None:
        super().__init__(interval, warmup, report)
        valid = Arguments(self)
        self.layer_interval = valid.integer("layer_interval", layer_interval, least=0)
        self.torch_interval = valid.integer("torch_interval", torch_interval, least=0)
        self.trace = valid.boolean("trace", trace)
        if trace and not torch_interval:
            raise UserError(
                "OpProfilerHook: a trace comes from torch.profiler, which torch_interval=0 turns "
                "off. Give torch_interval a number of iterations, such as 1000."
            )
        self._calls: list[tuple[Site, Timer, Cost]] = []
        self._data_clock: DataClock | None = None
        self._data_ms = 0.0
        self._optimizer_clock: OptimizerClock | None = None
        self._torch_times: TorchTimes | None = None
        self._layers: LayerProfiler
        self._first: WatchedStep | None = None
        self._layers_due: dict[str, int] = {}
        self._guarded: set[str] = set()
        self._verdict: Verdict | None = None
        self._torch_due: dict[str, int] = {}
        self._frames: int | None = None
        self._compiling = False
        self._run: dict[str, _Totals] = {}
        self._unpublished: dict[str, _Totals] = {}
        self._published: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)

    def table(self, phase: str = "train") -> str:
        """Summarise the timings so far.

        Args:
            phase: ``'train'``, ``'val'`` or ``'test'``.

        Returns:
            A text table of the parts of an iteration, as means over the run, and its bottleneck.
        """
        totals = self._run.get(phase)
        if totals is None:
            return f"No {phase} iteration was timed (warmup={self.warmup})."
        steps, parts = totals.breakdown.steps, totals.breakdown.parts()
        whole, data = sum(parts.values()), parts.pop(DATA, 0.0)
        parts.pop(OPERATORS, None)

        def row(name: str, ms: float, direction: str = "", calls: str = "") -> list[str]:
            return [name, direction, calls, f"{ms:.2f}", f"{ms / whole:.1%}"]

        rows = []
        by_operator: defaultdict[str, float] = defaultdict(float)
        for (op, direction), ms in sorted(totals.ms.items(), key=lambda item: -item[1]):
            rows.append(
                row(op, ms / steps, direction, f"{totals.calls[op, direction] / steps:.1f}")
            )
            by_operator[op] += ms / steps
        rows += [row(name, ms) for name, ms in parts.items()]
        rows += [row("whole step", whole - data), row(DATA, data), row("whole iteration", whole)]
        header = ["operator", "direction", "calls/iter", "ms/iter", "share"]
        title = f"Operator time in {phase}, over {steps} sampled iteration(s):"
        sentence = totals.breakdown.sentence(by_operator)
        if self.layers(phase):
            sentence = f"By kind of work: {sentence}"
        return f"{title}\n{format_table(header, rows, labels=2)}\n{sentence}"

    def layers(self, phase: str = "train") -> Layer | None:
        """Roll the layers' profile up.

        Args:
            phase: ``'train'``, ``'val'`` or ``'test'``.

        Returns:
            The model as a tree of means per iteration, or ``None`` if none was profiled.
        """
        return self._layers.tree(phase) if self._runner else None

    def before_run(self, runner: Runner) -> None:
        """Start timing the data loading.

        Args:
            runner: MMEngine's runner.
        """
        super().before_run(runner)
        if self._data_clock is None:
            self._data_clock = DataClock(runner, self._patches)

    def before_train(self, runner: Runner) -> None:
        """Start timing the optimiser and the transforms.

        Args:
            runner: MMEngine's runner.
        """
        if self._optimizer_clock is None:
            self._optimizer_clock = OptimizerClock(
                runner.optim_wrapper, _device_of(runner), self._patches
            )
            self._verdict = Verdict(runner, _device_of(runner), self._layers, self._patches)

    def after_run(self, runner: Runner) -> None:
        """Log :meth:`table` for each phase, and write the report.

        Args:
            runner: MMEngine's runner.
        """
        for phase in self._seen:
            totals = self._run.get(phase, _Totals())
            if summary := self._layers.summary(phase, totals.breakdown.parts().get(DATA, 0.0)):
                runner.logger.info(summary)
            runner.logger.info(self.table(phase))
        verdict, self._verdict = self._verdict, None
        if verdict and (advice := verdict.finish()):
            runner.logger.info(advice)
        self._data_clock = self._optimizer_clock = None
        self._guarded.clear()
        super().after_run(runner)

    def _setup(self, runner: Runner) -> None:
        self._layers = LayerProfiler(runner, self._journal)
        self._guarded.clear()
        self._data_clock = self._optimizer_clock = None
        if self.torch_interval and any(isinstance(hook, ProfilerHook) for hook in runner.hooks):
            self.torch_interval = 0
            runner.logger.warning(
                "torch runs one profiler at a time, and ProfilerHook has it. So OpProfilerHook "
                "does not divide torch's operators by kind, and writes no trace."
            )

    def _before_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, mode: str = "train"
    ) -> None:
        before, self._frames = self._frames, frames_compiled()
        if before is None:
            self._compiling = mode == "train" and bool(runner.cfg.get("compile"))
        else:
            self._compiling = before != self._frames
        self.before_run(runner)
        self._layers.watch = None
        super()._before_iter(runner, batch_idx, data_batch, mode)
        # Memory most often runs out in the very first step, so that one is always counted.
        first = mode == "train" and self._seen[mode] == 1
        if first and self.layer_interval and self._step is None and not self._compiling:
            self._first = WatchedStep.attach(runner.model, mode, _ignore)
            self._layers.begin(mode, self._first, _device_of(runner))

    def _after_iter(
        self,
        runner: Runner,
        batch_idx: int,
        data_batch: Any = None,
        outputs: Any = None,
        mode: str = "train",
    ) -> None:
        if self._first is not None:
            self._first.detach()
            self._first = None
            self._layers.remember(mode)
        super()._after_iter(runner, batch_idx, data_batch, outputs, mode)

    def _begin_sample(self, runner: Runner, phase: str, step: WatchedStep) -> None:
        self._calls.clear()
        self._data_ms = self._data_clock.ms if self._data_clock else 0.0
        self._torch_times = None
        due = self.torch_interval and self._seen[phase] >= self._torch_due.get(phase, 0)
        # A step that follows a compilation often compiles too. torch.profiler would count the
        # compiler's trial calls as the model's, and take minutes to read them.
        if due and not self._compiling and not torch.autograd._profiler_enabled():
            self._torch_due[phase] = self._seen[phase] + self.torch_interval
            self._torch_times = TorchTimes(_device_of(runner))
            step.contexts.append(self._torch_times)
        seen, traced = self._seen[phase], self.trace and self._torch_times is not None
        due = traced or seen >= self._layers_due.get(phase, 0)
        if due and self.layer_interval and not self._compiling:
            gap = seen - self.warmup - 1 + self.interval
            self._layers_due[phase] = seen + min(gap, self.layer_interval)
            self._layers.begin(phase, step, _device_of(runner), traced)
        if self._optimizer_clock is not None:
            watch = self._layers.watch
            self._optimizer_clock.start(watch.optimizer if watch else nullcontext)
        if phase == "train" and self._verdict:
            self._verdict.begin_step()

    def _watch(self, call: OpCall, site: Site) -> None:
        # No tensor is kept, and a CUDA timer is read only after the step.
        with hook_overhead():
            cost = call.spec.cost(*call.args)
            self._calls.append((site, call.timer, cost))
            if self._layers.watch is not None:
                self._layers.watch.add_operator(call, cost, site.dtype)

    def _end_sample(self, runner: Runner, phase: str, step_ms: float) -> None:
        step_ms -= sum(timer.delay_ms() for _, timer, _ in self._calls)
        by_site: defaultdict[Site, list[tuple[Timer, Cost]]] = defaultdict(list)
        for site, timer, cost in self._calls:
            by_site[site].append((timer, cost))
        records = [_record(site, calls, step_ms) for site, calls in by_site.items()]
        step: dict[str, Any] = {
            "data_ms": round(self._data_ms, 3),
            "step_ms": round(step_ms, 3),
            "operators_ms": round(sum(record["ms"] for record in records), 3),
            "optimizer_ms": round(self._optimizer_clock.stop() if self._optimizer_clock else 0, 3),
        }
        torch_times, self._torch_times = self._torch_times, None
        if torch_times is not None:
            step["torch_ms"] = torch_times.by_kind()
            if self.trace:
                rank = f".rank{runner.rank}" if runner.rank else ""
                path = Path(runner.log_dir, f"op_trace.{phase}{rank}.json")
                torch_times.save_trace(path, [site for site, _, _ in self._calls])
            torch_times.close()
        self._layers.write(phase, step_ms, _efficiencies)
        self._journal.write("op_profile", records)
        self._journal.write("step_profile", [step])
        for totals in (self._run, self._unpublished):
            totals.setdefault(phase, _Totals()).add(step, records)
        if phase == "train":
            self._publish(phase)
            if self._verdict:
                self._verdict.end_step(self._data_ms, step_ms)

    def _before_epoch(self, runner: Runner, mode: str = "train") -> None:
        self.before_run(runner)
        loop = getattr(runner, f"{mode}_loop")
        if mode not in self._guarded and hasattr(loop, "run_iter"):
            self._guarded.add(mode)
            self._patches.push(self._layers.guard(loop))
        # Each pass is timed from its first batch, or a short one would repeat the last one's times.
        if mode != "train" and self._seen[mode] > self.warmup:
            self._seen[mode] += (self.warmup - self._seen[mode]) % self.interval

    def _after_epoch(self, runner: Runner, mode: str = "train") -> None:
        # The logger shows the scalars of validation and test once, beside the metrics.
        self._publish(mode)

    def _publish(self, phase: str) -> None:
        totals = self._unpublished.pop(phase, None)
        if totals is None:
            return
        # The hub repeats a scalar's last value, so an operator that was not called gets a zero.
        self._published[phase].update(totals.ms)
        for op, direction in sorted(
            self._published[phase], key=lambda k: (k[0], k[1] != "forward")
        ):
            name = f"{op}_ms" if direction == "forward" else f"{op}_backward_ms"
            mean = totals.ms[op, direction] / totals.breakdown.steps
            self._journal.scalar(f"{phase}/{name}", mean)


def _device_of(runner: Runner) -> torch.device:
    return next((weight.device for weight in runner.model.parameters()), torch.device("cpu"))


def _record(site: Site, calls: list[tuple[Timer, Cost]], step_ms: float) -> dict[str, Any]:
    ms = sum(timer.ms() for timer, _ in calls)
    moved = sum(cost.bytes for _, cost in calls)
    flops = sum(cost.flops for _, cost in calls)
    return {
        **site._asdict(),
        "calls": len(calls),
        "ms": round(ms, 6),
        "bytes": moved,
        "flops": flops,
        **_efficiencies(site.device, site.dtype, len(calls), ms, moved, flops),
        "step_ms": round(step_ms, 3),
    }


def _ignore(call: OpCall, site: Site) -> None:
    pass


def _efficiencies(
    device: str, dtype: str | None, calls: int, ms: float, moved: int, flops: int
) -> dict[str, float | None]:
    least_io = moved / peak_bandwidth(device, moved // calls) if moved else 0.0
    least_compute = flops / peak_flops(device, dtype) if flops else 0.0
    return {
        "io_efficiency": _efficiency(least_io, ms),
        "compute_efficiency": _efficiency(least_compute, ms),
    }


def _efficiency(least_seconds: float, ms: float) -> float | None:
    # Two CUDA events with no kernel between them can carry the same time.
    return float(f"{least_seconds * 1e3 / ms:.4g}") if ms > 0 else None

"""The part of ``OpProfilerHook`` that profiles layers and memory over a run."""

import functools
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from mmengine.runner import Runner

from mmext.compat.patching import patch
from mmext.engine.dist import unwrapped

from ..base.compiled import is_compiled
from ..base.journal import Journal
from ..base.watched_step import WatchedStep
from ..layer_tree import Layer, bottleneck, layer_table, roll_up
from .growth import Growth
from .layer_watch import LayerWatch
from .memory import describe, is_out_of_memory, out_of_memory

_SUMMED = ("ms", "flops", "bytes", "saved_bytes")
Efficiency = Callable[..., dict[str, float | None]]


class LayerProfiler:
    """Writes ``layer_profile.jsonl`` and ``memory_profile.jsonl``, and the events on memory.

    Attributes:
        watch: That of the step that is running, if it is watched.
        memory: The line with the highest peak of each phase.
    """

    def __init__(self, runner: Runner, journal: Journal) -> None:
        self.watch: LayerWatch | None = None
        self.memory: dict[str, dict[str, Any]] = {}
        self._runner, self._journal = runner, journal
        self._steps: Counter[str] = Counter()
        self._sums: defaultdict[str, dict[tuple[str, ...], Counter[str]]] = defaultdict(dict)
        self._kept: dict[str, tuple[Counter[str], str]] = {}
        self._growth = Growth()

    def tree(self, phase: str) -> Layer | None:
        """The means so far, or ``None`` if no step of the phase was profiled."""
        if not (steps := self._steps[phase]):
            return None
        return roll_up(
            dict(zip(("layer", "type", "direction"), key, strict=True))
            | {name: total / steps for name, total in sums.items()}
            for key, sums in self._sums[phase].items()
        )

    def summary(self, phase: str, data_ms: float) -> str | None:
        if (model := self.tree(phase)) is None:
            return None
        title = f"Layer time in {phase}, over {self._steps[phase]} profiled iteration(s):"
        lines = [bottleneck(model, data_ms), title, layer_table(model)]
        return "\n".join([*lines, describe(self.memory[phase])])

    def begin(
        self, phase: str, step: WatchedStep, device: torch.device, trace: bool = False
    ) -> None:
        """Watch the coming step."""
        compiled = is_compiled(step.method)
        compiled |= phase == "train" and bool(self._runner.cfg.get("compile"))
        self.watch = LayerWatch(self._runner.model, device, compiled, trace)
        step.contexts.append(self.watch)

    def remember(self, phase: str) -> None:
        """End a watched step, and keep only what a message on running out of memory needs."""
        watch, self.watch = self.watch, None
        if watch is not None:
            self._kept[phase] = watch.memory.kept, self._journal.when

    def write(self, phase: str, step_ms: float, efficiency: Efficiency) -> None:
        """End a watched step, and write its records."""
        if (watch := self.watch) is None:
            return
        self.remember(phase)
        runner, training = self._runner, phase == "train"
        memory = watch.memory.record(runner.optim_wrapper if training else None)
        records = []
        for (scope, direction), row in watch.rows().items():
            # An operator's own count is the better one, but a convolution's formula covers it all.
            moved, flops = row.cost if row.cost.flops or not any(row.kernels) else row.kernels
            record = {
                "layer": scope.layer,
                "type": scope.type,
                "direction": direction,
                "calls": row.calls,
                "ms": round(row.ms, 4),
                "flops": flops,
                "bytes": moved,
                "saved_bytes": watch.memory.kept[scope.layer] if direction == "forward" else 0,
                "io_efficiency": None,
                "compute_efficiency": None,
                "step_ms": round(step_ms, 3),
            }
            if moved:
                record |= efficiency(memory["device"], row.dtype, row.calls, row.ms, moved, flops)
            records.append(record)
            sums = self._sums[phase].setdefault((scope.layer, scope.type, direction), Counter())
            sums.update({name: record[name] for name in _SUMMED})
        self._steps[phase] += 1
        self._journal.write("layer_profile", records)
        self._journal.write("memory_profile", [memory])
        if memory["peak_bytes"] >= self.memory.get(phase, memory)["peak_bytes"]:
            self.memory[phase] = memory
        if training and (
            event := self._growth.check(unwrapped(runner.model), runner.iter + 1, watch.memory)
        ):
            self._journal.event(event.kind, event.message, **event.fields)

    def guard(self, loop: Any) -> ExitStack:
        """Explain it if an iteration of the loop runs out of memory, until the result is closed."""
        run_iter = loop.run_iter

        @functools.wraps(run_iter)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return run_iter(*args, **kwargs)
            except Exception as error:
                if is_out_of_memory(error):
                    batch = kwargs.get("data_batch", args[-1] if args else None)
                    self._explain(error, batch)
                raise

        return patch("out_of_memory", loop, run_iter=guarded)

    def _explain(self, error: Exception, batch: Any) -> None:
        phase, layer = self._journal.position["phase"], None
        if self.watch is not None:
            layer = self.watch.memory.failed_in
            self.remember(phase)
        if layer is None:
            names = {id(m): name for name, m in unwrapped(self._runner.model).named_modules()}
            for frame, _ in traceback.walk_tb(error.__traceback__):
                layer = names.get(id(frame.f_locals.get("self")), layer)
        kept, kept_when = self._kept.get(phase, (Counter(), ""))
        message, fields = out_of_memory(self._journal.when, layer, kept, kept_when, batch)
        self._journal.event("out_of_memory", message, **fields)

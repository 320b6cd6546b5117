"""The part of ``OpProfilerHook`` that says what to do about a slow training run."""

from collections import deque
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_gather_object
from mmengine.runner import Runner

from mmext.ops.runtime.timer import Timer
from mmext.utils import format_table

from ..base.journal import Journal
from ..base.optimizers import each_wrapper, wrap_method
from .advice import Advice, Adviser, Pace
from .layer_profiler import LayerProfiler
from .stragglers import find_straggler
from .transform_times import TransformClock

# In timed iterations: the fewest that advice rests on, the first review, and the gap to the next.
_LEAST, _FIRST, _GAP = 3, 10, 50


class Verdict:
    """Writes ``transform_profile.jsonl`` and ``advice.jsonl``, and names a straggling rank."""

    def __init__(
        self, runner: Runner, device: torch.device, layers: LayerProfiler, patches: ExitStack
    ) -> None:
        self._runner, self._device, self._layers = runner, device, layers
        self._journal = Journal(runner)  # It stays at the last timed training iteration.
        self._transforms = TransformClock(runner.train_dataloader, patches)
        self._adviser = Adviser(runner, device)
        self._times: deque[tuple[float, float, float]] = deque(maxlen=_GAP)
        self._timed = self._reviewed = 0
        self._advice: list[Advice] | None = None
        self._straggler: str | None = None
        self._forward: Timer | None = None
        self._in_forward = False
        if runner.world_size > 1:
            for wrapper in each_wrapper(runner.optim_wrapper):
                patches.push(wrap_method(wrapper, "backward", before=self._end_forward))

    def begin_step(self) -> None:
        """Before a timed training step."""
        self._journal.move_to("train", 0)
        if not self._timed:
            self._transforms.restart()
        if self._runner.world_size > 1:
            self._forward, self._in_forward = Timer(self._device), True
            self._forward.mark()

    def end_step(self, data_ms: float, step_ms: float) -> None:
        """After that step. All ranks must call this."""
        self._end_forward()
        self._times.append((data_ms, self._forward.ms() if self._forward else 0.0, step_ms))
        self._timed += 1
        if self._timed % _GAP == _FIRST:
            self.review()

    def review(self) -> None:
        """Write the records, and judge the latest timed iterations. All ranks must call this."""
        if self._reviewed == self._timed:
            return
        self._reviewed = self._timed
        self._journal.write("transform_profile", self._transforms.take())
        event = find_straggler(all_gather_object(list(self._times)))
        if self._runner.rank:
            return
        if event and not self._straggler:
            self._straggler = event.message
            self._journal.event(event.kind, event.message, **event.fields)
        if self._timed >= _LEAST:
            peak = self._layers.memory.get("train", {}).get("peak_bytes", 0)
            try:
                self._advice = self._adviser.advise(self._pace(), self._layers.tree("train"), peak)
            except Exception as error:  # A trial that runs out of memory must not end training.
                self._runner.logger.warning(f"No advice was made: {type(error).__name__}: {error}")
                return
            self._journal.write("advice", [advice._asdict() for advice in self._advice])

    def finish(self) -> str:
        """Review once more. Give the transforms' times and the advice, which may be empty."""
        self.review()
        lines = [*self._loading(), *filter(None, [self._straggler])]
        if self._advice:
            lines.append("What would gain most, each alone. Set it in the config or --cfg-options:")
            lines += [
                f"  {number}. {one.config} would save about {one.gain:.0%}. {one.reason}"
                for number, one in enumerate(self._advice, 1)
            ]
        elif self._advice is not None:
            lines.append("Of the settings that the profiler knows, none would save 5% of the time.")
        return "\n".join(lines)

    def _end_forward(self, *args: Any, **kwargs: Any) -> None:
        if self._forward and self._in_forward:
            self._in_forward = False
            self._forward.mark()

    def _pace(self) -> Pace:
        data, _, step = np.median(self._times, axis=0).tolist()
        workers, load = self._transforms.workers, data
        if workers:
            # Workers deliver in bursts, so the waits of every tenth iteration can mislead.
            load = sum(self._transforms.per_batch().values())
            waits = float(np.mean([times[0] for times in self._times]))
            if not load and waits > 0.1 * step:
                load = workers * (waits + step)
        return Pace(step, load, workers, self._transforms.batch_size)

    def _loading(self) -> list[str]:
        times, workers = self._transforms.per_batch(), self._transforms.workers
        if not (whole := sum(times.values())):
            if not (self._timed and self._transforms.came_late):
                return []
            return [
                "No transform was timed. MMEngine's loop by iteration starts its workers before "
                "any hook: train with `mmext train`, or with num_workers=0."
            ]
        rows = [
            [str(position), name, f"{ms:.2f}", f"{ms / whole:.1%}"]
            for (position, name), ms in times.items()
        ]
        (_, slowest), ms = max(times.items(), key=lambda item: item[1])
        words = f"The slowest transform is {slowest}, with {ms / whole:.0%} of the loading."
        pace = self._pace()
        if pace.iteration() > 1.1 * pace.step and not self._adviser.free_cores(workers):
            words += " No core is free for another loader worker, so lighten the pipeline."
        table = format_table(["position", "transform", "ms/batch", "share"], rows, labels=2)
        return [f"Data loading in train, with {workers} worker(s):", table, words]

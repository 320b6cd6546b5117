"""Timing each transform of a loader's pipelines, in whichever process runs them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from mmext.compat.patching import patch

# All that this process has counted. A mosaic loads other images, whose steps are not its own time.
_counted_ms = 0.0


class _TimedSteps(list):
    """A pipeline's own transforms. A loop over them is timed from each step to the next.

    So no transform is wrapped, and code that looks for one by its class still finds it.
    """

    def __init__(self, steps: Sequence[Any], slots: list[int], table: Tensor) -> None:
        super().__init__(steps)
        self._slots, self._table = slots, table

    def __reduce__(self) -> tuple[Any, ...]:
        return _TimedSteps, (self.copy(), self._slots, self._table)

    def __iter__(self) -> Iterator[Any]:
        global _counted_ms
        if len(self) != len(self._slots):  # A hook has changed the pipeline.
            yield from self.copy()
            return
        worker = get_worker_info()
        row = self._table.numpy()[(worker.id + 1) % len(self._table) if worker else 0]
        for slot, step in zip(self._slots, self.copy(), strict=True):
            start = time.perf_counter() * 1e3 - _counted_ms
            try:
                yield step
            finally:  # A transform that drops its image ends the loop.
                ms = time.perf_counter() * 1e3 - _counted_ms - start
                _counted_ms += ms
                row[slot] += 1, ms


class TransformClock:
    """Counts calls and time in shared memory, in which each worker has a row to itself.

    Attributes:
        workers: The loader's ``num_workers``.
        batch_size: Its batch size.
    """

    def __init__(self, loader: Any, patches: ExitStack) -> None:
        self.workers: int = getattr(loader, "num_workers", 0)
        sampler = getattr(loader, "batch_sampler", None)
        self.batch_size: int = getattr(sampler, "batch_size", None) or 1
        pipelines: dict[int, tuple[Any, str, int]] = {}
        outermost = _find_pipelines(getattr(loader, "dataset", None), pipelines)
        self._slots: dict[tuple[int, str], int] = {}
        slots = {
            key: [
                self._slots.setdefault((position, _name(step)), len(self._slots))
                for position, step in enumerate(getattr(owner, attribute), first)
            ]
            for key, (owner, attribute, first) in pipelines.items()
        }
        self._last_steps = sorted({slots[key][-1] for key in outermost})
        self._table = torch.zeros(self.workers + 1, len(self._slots), 2, dtype=torch.float64)
        if self.workers and self._slots:
            self._table.share_memory_()
        for key, (owner, attribute, _) in pipelines.items():
            steps = _TimedSteps(getattr(owner, attribute), slots[key], self._table)
            patches.push(patch("transform_times", owner, **{attribute: steps}))
        self._start = self._taken = self._sums()

    @property
    def came_late(self) -> bool:
        """Whether the workers have a copy of the pipeline from before this clock."""
        return bool(self.workers and self._slots and not self._table[1:].any())

    def restart(self) -> None:
        """Forget the calls so far."""
        self._start = self._taken = self._sums()

    def take(self) -> list[dict[str, Any]]:
        """The lines of ``transform_profile.jsonl`` for the calls since the last time."""
        before, self._taken = self._taken, self._sums()
        sums = self._taken - before
        shared = {"batch_size": self.batch_size, "workers": self.workers}
        return [
            {"transform": name, "position": position, "calls": int(calls), "ms": round(ms, 3)}
            | shared
            for (position, name), (calls, ms) in zip(self._slots, sums.tolist(), strict=True)
            if calls
        ]

    def per_batch(self) -> dict[tuple[int, str], float]:
        """The mean milliseconds of a batch since :meth:`restart`, by position and transform."""
        calls, ms = (self._sums() - self._start).T
        if not (batches := calls[self._last_steps].sum() / self.batch_size):
            return {}
        return dict(sorted(zip(self._slots, (ms / batches).tolist(), strict=True)))

    def _sums(self) -> np.ndarray:
        return self._table.numpy().sum(axis=0)


def _find_pipelines(dataset: Any, found: dict[int, tuple[Any, str, int]]) -> list[int]:
    """Add each pipeline as its owner, attribute and first position, and give the outermost."""
    inner = getattr(dataset, "datasets", None) or [getattr(dataset, "dataset", None)]
    below = [key for part in inner if part is not None for key in _find_pipelines(part, found)]
    pipeline = getattr(dataset, "pipeline", None)
    owner, name = (dataset, "pipeline") if isinstance(pipeline, list) else (pipeline, "transforms")
    steps = getattr(owner, "__dict__", {}).get(name)
    if type(steps) is not list or not steps:
        return below
    ends = (first + len(getattr(one, its)) for one, its, first in map(found.__getitem__, below))
    found[id(owner)] = owner, name, max(ends, default=0)
    return [id(owner)]


def _name(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)

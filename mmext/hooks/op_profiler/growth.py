"""Noticing that memory grows steadily, and finding the layer behind it."""

import itertools
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mmengine.structures import BaseDataElement
from torch import Tensor, nn

from ..base.journal import Event
from .memory import StepMemory, Storages, mib, note

_SAMPLES = 5
_LEAST_IN_LAYER = 2**20
# Allocators and caches move a whole process's memory by themselves.
_LEAST_IN_PROCESS = 2**28


class _Sample(NamedTuple):
    iteration: int
    resident: int
    held: Counter[tuple[str, str]]  # By layer and attribute.
    outputs: Storages


class Growth:
    """Compares the last five profiled training steps, and warns once of each place."""

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES)
        self._reported: set[str | None] = set()

    def check(self, model: nn.Module, iteration: int, memory: StepMemory) -> Event | None:
        alive = {s: place for s, place in memory.outputs.items() if not s.expired()}
        self._samples.append(_Sample(iteration, memory.resident, _held(model), alive))
        if len(self._samples) < _SAMPLES:
            return None
        layer, rate, cause = next(self._causes(), (None, 0.0, ""))
        if not rate or layer in self._reported or (layer is None and self._reported):
            return None
        self._reported.add(layer)
        message = (
            f"Memory has grown steadily since train iteration {self._samples[0].iteration}, by "
            f"{mib(1000 * rate)} in 1000 iterations. {cause}"
        )
        return Event("memory_growth", message, {"layer": layer, "bytes_per_iter": round(rate)})

    def _causes(self) -> Iterator[tuple[str | None, float, str]]:
        """The surest first."""
        samples = self._samples
        held = [place for place, _ in samples[-1].held.most_common()]
        for layer, attribute in sorted(held, key=lambda place: place[0] in self._reported):
            if rate := self._steady([s.held[layer, attribute] for s in samples], _LEAST_IN_LAYER):
                holder = f"The attribute {attribute} of {layer or 'the model'}"
                yield layer, rate, f"{holder} holds ever more tensors. Empty it, or store numbers."
        survivors = []
        seen: Storages = {}
        for sample in samples:
            sizes: Counter[str] = Counter()
            for storage, (layer, size) in sample.outputs.items():
                if storage not in seen and not storage.expired():
                    sizes[layer] += size
            seen.update(sample.outputs)
            survivors.append(sizes)
        for layer, _ in survivors[0].most_common():
            rate = min(sizes[layer] for sizes in survivors)
            if rate * (samples[-1].iteration - samples[0].iteration) >= _LEAST_IN_LAYER:
                yield layer, rate, f"The outputs of {layer} are never freed. See what stores them."
        if rate := self._steady([sample.resident for sample in samples], _LEAST_IN_PROCESS):
            yield None, rate, "No layer holds it. Look at the hooks, the data set and global lists."

    def _steady(self, sizes: Sequence[int], least: int) -> float:
        """Bytes per iteration, or 0. A cache that fills slows down, and a leak does not."""
        points = [(s.iteration, size) for s, size in zip(self._samples, sizes, strict=True)]
        grown = sizes[-1] - sizes[0]
        if grown < least:
            return 0.0
        mean = grown / (points[-1][0] - points[0][0])
        rates = ((b - a) / (j - i) for (i, a), (j, b) in itertools.pairwise(points))
        return mean if min(rates) > 0.7 * mean else 0.0


def _held(model: nn.Module) -> Counter[tuple[str, str]]:
    held: Counter[tuple[str, str]] = Counter()
    for layer, module in model.named_modules():
        for attribute, value in itertools.chain(vars(module).items(), module._buffers.items()):
            if attribute not in ("_parameters", "_buffers", "_modules"):
                storages: Storages = {}
                _find(value, storages, depth=3)
                if storages:
                    held[layer, attribute] = sum(size for _, size in storages.values())
    return held


def _find(value: Any, storages: Storages, depth: int) -> None:
    if isinstance(value, Tensor):
        note(storages, value, "")
    elif depth and isinstance(value, list | tuple | set | deque | dict | BaseDataElement):
        for item in value.values() if isinstance(value, dict | BaseDataElement) else value:
            _find(item, storages, depth - 1)

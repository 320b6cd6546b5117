"""Training batches that depend on the seed and their place alone, so a run can start anywhere."""

import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_rank
from torch.utils.data import get_worker_info

from mmext.utils import UserError

from .data_loader import SeekableDataLoader
from .eval_context import random_state_kept
from .random_state import RandomState


class BatchStream:
    """Starts a loader at any batch of any pass over its data, and loads none of those before.

    A worker's generators cannot be saved, since it runs ahead of training. So it seeds them anew
    for each batch. With no workers, the pipeline draws from the process's own generators.
    """

    def __init__(self, loader: SeekableDataLoader, seed: int) -> None:
        self.loader, self.seed = loader, seed
        # Dropping an iterator of InfiniteSampler would close that sampler for good.
        self._unfinished: list[_Pass] = []

    def one_pass(self, number: int, skip: int = 0) -> Iterator[Any]:
        """The batches of one pass but the first ``skip``. The caller sets the sampler's epoch."""
        indices = self._pass(number)
        indices.skip(skip)
        return self._load(indices)

    def endless(self, skip: int = 0) -> Iterator[Any]:
        """The batches of pass after pass, but the first ``skip``."""
        for number in itertools.count():
            for sampler in (
                self.loader.sampler,
                getattr(self.loader.batch_sampler, "sampler", None),
            ):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(number)  # type: ignore[union-attr]
                    break
            indices = self._pass(number)
            skip -= indices.skip(skip)
            if not skip:
                if self.loader.seekable:
                    self._unfinished.append(indices)
                yield from self._load(indices)
                self._unfinished = [other for other in self._unfinished if other is not indices]
            if not indices.taken:
                raise UserError(
                    "train_dataloader gives no batch, since its data set has too few samples. "
                    "Lower batch_size, or turn drop_last off."
                )

    def _pass(self, number: int) -> "_Pass":
        source = self.loader.batch_sampler if self.loader.seekable else self.loader
        return _Pass(source, self.seed, number)

    def _load(self, indices: "_Pass") -> Iterator[Any]:
        if not self.loader.seekable:
            return indices
        seeded = (
            _SeededBatch(batch, (self.seed, indices.number, indices.taken, get_rank()))
            for batch in indices
        )
        # Making an iterator draws from torch's generator, unless persistent workers reuse one.
        with self.loader.sampling(seeded), random_state_kept():
            return iter(self.loader)


class _Pass:
    """One pass of a sampler. Some draw from the global generators, so it gets a set of its own."""

    def __init__(self, source: Any, seed: int, number: int) -> None:
        self.number, self.taken = number, 0
        with random_state_kept():
            _seed_generators((seed, number))
            self._items = iter(source)
            self._random = RandomState()

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        if not self.skip(1):
            raise StopIteration
        return self._item

    def skip(self, count: int) -> int:
        """Move on by ``count`` items or to the end, and return by how many."""
        before = self.taken
        with random_state_kept():
            self._random.restore()
            for item in itertools.islice(self._items, count):
                self._item = item
                self.taken += 1
            self._random = RandomState()
        return self.taken - before


class _SeededBatch(list):
    """A batch's indices, which seed the worker that receives them.

    A worker unpickles the indices just before it loads them, and torch offers no hook there.
    """

    def __init__(self, indices: Iterable[Any], key: tuple[int, ...]) -> None:
        super().__init__(indices)
        self.key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self.key)


def _seed_worker(indices: list[Any], key: tuple[int, ...]) -> list[Any]:
    if get_worker_info() is not None:
        _seed_generators(key)
    return indices


def _seed_generators(key: tuple[int, ...]) -> None:
    # Python and NumPy share an algorithm, so one seed would give them the same numbers.
    words = np.random.SeedSequence(key).generate_state(6)
    random.seed(words[:2].tobytes())
    np.random.seed(words[2:4])
    torch.default_generator.manual_seed(int(words[4:].view(np.uint64)[0]))

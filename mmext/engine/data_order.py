"""Training batches that depend on the seed and their place alone, so a run can start anywhere."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_rank
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from mmext.utils import UserError

from .eval_context import random_state_kept
from .random_state import RandomState


class Feed:
    """Starts a loader at any batch of any pass over its data, and loads none of those before.

    A worker's generators cannot be saved, since it runs ahead of training. So it seeds them anew
    for each batch. With no workers, the pipeline draws from the process's own generators.
    """

    def __init__(self, loader: DataLoader, seed: int) -> None:
        self.loader, self._seed = loader, seed
        #: False for a stream, whose batches have no indices and must be loaded to be skipped.
        self.seekable = _has_indices(loader)
        # Dropping an iterator of InfiniteSampler would close that sampler for good.
        self._unfinished: list[_Pass] = []
        if self.seekable:
            loader.worker_init_fn = partial(_start_worker, loader.worker_init_fn)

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
                if self.seekable:
                    self._unfinished.append(indices)
                yield from self._load(indices)
                self._unfinished = [other for other in self._unfinished if other is not indices]
            if not indices.taken:
                raise UserError(
                    "train_dataloader gives no batch, since its data set has too few samples. "
                    "Lower batch_size, or turn drop_last off."
                )

    def _pass(self, number: int) -> "_Pass":
        source = self.loader.batch_sampler if self.seekable else self.loader
        return _Pass(source, self._seed, number)

    def _load(self, indices: "_Pass") -> Iterator[Any]:
        if not self.seekable:
            return indices
        seeded = (
            _Batch(batch, (self._seed, indices.number, indices.taken, get_rank()))
            for batch in indices
        )
        # A new iterator draws from torch's generator, and one of persistent workers does not.
        with sampling(self.loader, seeded), random_state_kept():
            return iter(self.loader)


@contextmanager
def sampling(loader: DataLoader, batches: Iterable[Any]) -> Iterator[None]:
    """Give ``batches`` of indices to an iteration that starts in this block.

    Afterwards hooks find the loader's own batch sampler again. A stream is left as it is.
    """
    if not _has_indices(loader):
        yield
        return
    own = loader.batch_sampler
    set_batch_sampler(loader, batches)
    try:
        yield
    finally:
        set_batch_sampler(loader, own)


def set_batch_sampler(loader: DataLoader, batches: Iterable[Any] | None) -> None:
    """Change what the loader's next iteration takes, which torch forbids once it is built."""
    object.__setattr__(loader, "batch_sampler", batches)
    if loader._iterator is not None:  # That of persistent workers, which is used again.
        loader._iterator._index_sampler = batches


def _has_indices(loader: DataLoader) -> bool:
    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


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


class _Batch(list):
    """A batch's indices, with what seeds the worker that loads it."""

    def __init__(self, indices: Iterable[Any], key: tuple[int, ...]) -> None:
        super().__init__(indices)
        self.key = key


def _start_worker(start: Callable[[int], None] | None, worker: int) -> None:
    if start is not None:
        start(worker)
    dataset: Any = get_worker_info().dataset  # type: ignore[union-attr]
    load_batch = getattr(dataset, "__getitems__", None)

    def load(indices: list[Any]) -> Any:
        if isinstance(indices, _Batch):
            _seed_generators(indices.key)
        return load_batch(indices) if load_batch else [dataset[index] for index in indices]

    # This is the worker's own copy of the data set, and torch asks it for whole batches.
    dataset.__getitems__ = load


def _seed_generators(key: tuple[int, ...]) -> None:
    # Python and NumPy share an algorithm, so one seed would give them the same numbers.
    words = np.random.SeedSequence(key).generate_state(6)
    random.seed(words[:2].tobytes())
    np.random.seed(words[2:4])
    torch.default_generator.manual_seed(int(words[4:].view(np.uint64)[0]))

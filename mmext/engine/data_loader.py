"""A ``DataLoader`` that loads the batches that it is given. torch's fixes them when it is built."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from mmext.utils.signals import mmext_handles_sigterm

from .subclassing import combine_subclasses


class _BatchSource:
    """What torch's iterators sample from. That of persistent workers keeps it between passes."""

    default: Any = None
    override: Any = None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.default if self.override is None else self.override)

    def __len__(self) -> int:
        return len(self.default if self.override is None else self.override)


class SeekableDataLoader(DataLoader):
    """Behaves as a ``DataLoader`` until :meth:`set_batches`. Hooks see its own samplers."""

    @cached_property
    def _source(self) -> _BatchSource:
        return _BatchSource()

    @property
    def seekable(self) -> bool:
        """False for a stream, whose batches have no indices and must be loaded to be skipped."""
        return self.batch_sampler is not None and not isinstance(self.dataset, IterableDataset)

    def set_batches(self, batches: Iterable[Any] | None) -> None:
        """Load these lists of indices from the next pass on, or with ``None`` the sampler's."""
        self._source.override = batches if self.seekable else None

    @contextmanager
    def sampling(self, batches: Iterable[Any]) -> Iterator[None]:
        """Give ``batches`` to an iteration that starts in this block."""
        self.set_batches(batches)
        try:
            yield
        finally:
            self.set_batches(None)

    def stop_workers(self) -> None:
        """End any persistent workers. The next pass starts new ones."""
        self._iterator = None

    def _get_iterator(self) -> Any:
        """Start workers that outlive a SIGTERM to the whole job, while this process winds up."""
        if not (self.num_workers and mmext_handles_sigterm() and hasattr(signal, "sigwaitinfo")):
            return super()._get_iterator()
        # Workers inherit the mask. A fork server would keep it, for all its later children.
        method = (self.multiprocessing_context or multiprocessing).get_start_method()
        blocked = set() if method == "forkserver" else {signal.SIGTERM}
        init, mask = self.worker_init_fn, signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        self.worker_init_fn = partial(_start_worker, os.getpid(), init)
        try:
            return super()._get_iterator()
        finally:
            self.worker_init_fn = init
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @property
    def _index_sampler(self) -> _BatchSource:
        self._source.default = super()._index_sampler
        return self._source


def _start_worker(parent: int, init: Callable[[int], None] | None, worker_id: int) -> None:
    """Heed only the parent's SIGTERM, with which torch and multiprocessing end a worker."""

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()
    if init is not None:
        init(worker_id)


def as_seekable(loader: DataLoader) -> SeekableDataLoader:
    """Return a seekable loader with the class, settings, data set and samplers of ``loader``."""
    if isinstance(loader, SeekableDataLoader):
        return loader
    # A shallow copy, since the constructor of a subclass may take any arguments.
    twin: SeekableDataLoader = object.__new__(combine_subclasses(type(loader), SeekableDataLoader))
    vars(twin).update(vars(loader), _iterator=None)
    return twin

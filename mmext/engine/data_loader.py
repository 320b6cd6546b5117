"""A ``DataLoader`` that loads the batches that it is given. torch's fixes them when it is built."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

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

    @property
    def _index_sampler(self) -> _BatchSource:
        self._source.default = super()._index_sampler
        return self._source


def as_seekable(loader: DataLoader) -> SeekableDataLoader:
    """Return a seekable loader with the class, settings, data set and samplers of ``loader``."""
    if isinstance(loader, SeekableDataLoader):
        return loader
    # A shallow copy, since the constructor of a subclass may take any arguments.
    twin: SeekableDataLoader = object.__new__(combine_subclasses(type(loader), SeekableDataLoader))
    vars(twin).update(vars(loader), _iterator=None)
    return twin

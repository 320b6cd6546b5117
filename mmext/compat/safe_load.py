"""What ``torch.load`` must accept, with ``weights_only`` on, to read an MMEngine checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer


@contextmanager
def mmengine_classes_allowed() -> Iterator[None]:
    """Let ``torch.load`` rebuild log histories and numeric NumPy arrays in this block."""
    # torch forgets an entry at the end of the block, even one that was there before.
    present = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([item for item in _needed() if item not in present]):
        yield


def _needed() -> list[Any]:
    numeric = "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
    # NumPy 2 renamed the module that holds these, and a file may come from either side of that.
    builders: list[Any] = [np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    return [
        HistoryBuffer,
        (_history_statistic, "builtins.getattr"),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in numeric},
        *[
            (builder, f"numpy.{core}.multiarray.{builder.__name__}")
            for builder in builders
            for core in ("core", "_core")
        ],
    ]


def _history_statistic(owner: object, name: str) -> Any:
    """Stand in for ``getattr``, by which pickle names the methods that a history refers to.

    The real one would let a file reach any object in the process.
    """
    if owner is HistoryBuffer and name in ("min", "max", "mean", "current"):
        return getattr(HistoryBuffer, name)
    raise UnpicklingError(f"Unsupported attribute lookup: {name!r} of {owner!r}")

"""What ``torch.load`` must accept, with ``weights_only`` on, for MMEngine's and MMCV's files."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer

# MMEngine's, and that of MMCV 1.x.
_CONFIG_MODULES = ("mmengine.config.config", "mmcv.utils.config")


class SavedConfig(dict):
    """The values of a pickled ``Config``. A real one can import modules when it is read."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.update(state[0])


class _SavedConfigDict:
    """Turns a pickled ``ConfigDict`` into one of the few mappings that torch will fill."""

    def __new__(cls, *args: Any) -> Any:
        # MMEngine passes a dict. MMCV 1.x passes its items, and then sets them once more.
        return OrderedDict(args[0] if args and isinstance(args[0], dict) else args)


@contextmanager
def mmengine_classes_allowed() -> Iterator[None]:
    """Let ``torch.load`` rebuild log histories, configs and NumPy's numbers and text here."""
    # torch forgets an entry at the end of the block, even one that was there before.
    present = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([item for item in _needed() if item not in present]):
        yield


def _needed() -> list[Any]:
    codes = "?SU" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
    # NumPy 2 renamed the module that holds these, and a file may come from either side of that.
    builders: list[Any] = [np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    return [
        HistoryBuffer,
        (_history_statistic, "builtins.getattr"),
        *[(SavedConfig, f"{module}.Config") for module in _CONFIG_MODULES],
        *[(_SavedConfigDict, f"{module}.ConfigDict") for module in _CONFIG_MODULES],
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in codes},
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

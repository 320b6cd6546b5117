"""What ``torch.load`` must accept, with ``weights_only`` on, for MMEngine's and MMCV's files."""

import codecs
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import checkpoint as _checkpoint
from torch import serialization

from ..patching import environment, log_patch, patch
from ..torch_versions import torch_before

# MMEngine's, and that of MMCV 1.x.
_CONFIG_MODULES = ("mmengine.config.config", "mmcv.utils.config")


class SavedConfig(dict):
    """The values of a pickled ``Config``. A real one can import modules when it is read."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.update(state[0])


@contextmanager
def mmengine_classes_allowed() -> Iterator[None]:
    """Let ``torch.load`` rebuild log histories, configs and NumPy's numbers and text here."""
    # torch's own context is new in 2.5, and forgets even an entry that was there before it.
    added = [item for item in _needed() if item not in serialization.get_safe_globals()]
    serialization.add_safe_globals(added)
    log_patch("safe_globals")
    try:
        yield
    finally:
        kept = [item for item in serialization.get_safe_globals() if item not in added]
        serialization.clear_safe_globals()
        serialization.add_safe_globals(kept)


@contextmanager
def weights_only_forced() -> Iterator[None]:
    """Make every ``torch.load`` in this block use ``weights_only``, whatever its caller says."""
    log_patch("weights_only")
    with ExitStack() as stack:
        stack.enter_context(
            environment(TORCH_FORCE_WEIGHTS_ONLY_LOAD="1", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=None)
        )
        if hasattr(_checkpoint, "_safe_torch_load"):
            # OneDL's fork reads through this, which allows the real `getattr` in place of ours.
            stack.enter_context(patch("weights_only", _checkpoint, _safe_torch_load=torch.load))
        if torch_before("2.6"):
            # These tests lead to the readers of TorchScript and tar archives, which can run code
            # in spite of weights_only (CVE-2025-32434). Later releases refuse such files.
            for test in ("_is_torchscript_zip", "_should_read_directly"):
                stack.enter_context(patch("weights_only", serialization, **{test: lambda _: False}))
        yield


@functools.cache
def _needed() -> tuple[Any, ...]:
    dtypes = "?SU" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
    # NumPy 2 renamed the module that holds these, and a file may come from either side of that.
    builders: list[Any] = [np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    return (
        HistoryBuffer,
        _alias("builtins.getattr", _history_statistic),
        SavedConfig,
        *[_alias(f"{module}.Config", SavedConfig) for module in _CONFIG_MODULES],
        *[_alias(f"{module}.ConfigDict", _saved_config_dict) for module in _CONFIG_MODULES],
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in dtypes},
        *[
            _alias(f"numpy.{core}.multiarray.{builder.__name__}", builder)
            for builder in builders
            for core in ("core", "_core")
        ],
        # Recent releases of torch accept these by themselves. Bytes are pickled as encoded text.
        *(codecs.encode, bytearray, complex, set),
    )


def _alias(path: str, build: Callable[..., Any]) -> type:
    """What a file gets for the class or function ``path``. torch takes such pairs only from 2.6."""
    module, _, name = path.rpartition(".")
    return type(name, (), {"__module__": module, "__new__": lambda cls, *args: build(*args)})


def _saved_config_dict(*args: Any) -> OrderedDict[str, Any]:
    """Turn a pickled ``ConfigDict`` into one of the few mappings that torch will fill."""
    # MMEngine passes a dict. MMCV 1.x passes its items, and then sets them once more.
    return OrderedDict(args[0] if args and isinstance(args[0], dict) else args)


def _history_statistic(owner: object, name: str) -> Any:
    """Stand in for ``getattr``, by which pickle names the methods that a history refers to.

    The real one would let a file reach any object in the process.
    """
    if owner is HistoryBuffer and name in ("min", "max", "mean", "current"):
        return getattr(HistoryBuffer, name)
    raise UnpicklingError(f"Unsupported attribute lookup: {name!r} of {owner!r}")

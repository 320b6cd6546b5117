"""The table of the functions that stand in for MMCV's."""

from collections.abc import Callable
from typing import Any

import torch

from ..mmcv_adapters.base import ADAPTERS, CallAdapter


def kernels() -> Any:
    # Imported late: a program that only imports mmdet.models must not wait for a build.
    import mmext.ops  # noqa: F401

    return torch.ops.mmext


def _stand_in(adapter: CallAdapter) -> Callable[..., Any]:
    """MMCV's function, as a call of mmext's operator whose results go to MMCV's buffers."""
    name = adapter.operator + ("_backward" if adapter.direction == "backward" else "")

    def stand_in(*args: Any, **keywords: Any) -> Any:
        call = adapter.read(*args, **keywords)
        outputs = getattr(kernels(), name)(*call.args)
        return call.write_back((outputs,) if isinstance(outputs, torch.Tensor) else outputs)

    return stand_in


FUNCTIONS = {name: _stand_in(adapter) for name, adapter in ADAPTERS.items()}
# Those of them that `accelerate()` leaves with a compiled MMCV.
NOT_ROUTED: set[str] = set()


def supplied(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add a stand-in, in place of any that the adapter of its name gives."""
    FUNCTIONS[function.__name__] = function
    return function


def supplied_if_missing(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that has no kernel of mmext's, and so no advantage over MMCV's."""
    NOT_ROUTED.add(function.__name__)
    return supplied(function)

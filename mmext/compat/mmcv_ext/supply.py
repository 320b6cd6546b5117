"""The table of the functions that stand in for MMCV's."""

from collections.abc import Callable
from typing import Any

import torch

FUNCTIONS: dict[str, Callable[..., Any]] = {}
# Those of them that `accelerate()` leaves with a compiled MMCV.
NOT_ROUTED: set[str] = set()


def supplied(function: Callable[..., Any]) -> Callable[..., Any]:
    FUNCTIONS[function.__name__] = function
    return function


def supplied_if_missing(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that has no kernel of mmext's, and so no advantage over MMCV's."""
    NOT_ROUTED.add(function.__name__)
    return supplied(function)


def kernels() -> Any:
    # Imported late: a program that only imports mmdet.models must not wait for a build.
    import mmext.ops  # noqa: F401

    return torch.ops.mmext

"""The table of the functions that stand in for MMCV's."""

from collections.abc import Callable
from typing import Any

import torch

FUNCTIONS: dict[str, Callable[..., Any]] = {}


def supplied(function: Callable[..., Any]) -> Callable[..., Any]:
    FUNCTIONS[function.__name__] = function
    return function


def kernels() -> Any:
    # Imported late: a program that only imports mmdet.models must not wait for a build.
    import mmext.ops  # noqa: F401

    return torch.ops.mmext

"""Calling a loss or an assigner on made-up input, to learn its interface when a head is built.

MMDetection's parts share method names but not what they take, and declare neither.
"""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Result = TypeVar("_Result")


def try_out(part: Any, call: Callable[[Any, str], _Result]) -> _Result | Exception:
    """Give ``call(a copy of part, device)``, or what it raises. Torch's random state is kept."""
    result = _on_device(part, call, "cpu")
    # Some of a full MMCV's operators, such as that of MMRotate's IoU loss, are for CUDA alone.
    if isinstance(result, RuntimeError) and torch.cuda.is_available():
        return _on_device(part, call, "cuda")
    return result


def describe(*failures: object) -> str:
    """List what went wrong in some trials, each thing once. Of an error, give the first line."""
    lines = (
        ": ".join([type(one).__name__, *str(one).splitlines()[:1]])
        if isinstance(one, Exception)
        else str(one)
        for one in failures
    )
    return "; ".join(dict.fromkeys(lines))


def _on_device(part: Any, call: Callable[[Any, str], _Result], device: str) -> _Result | Exception:
    part = copy.deepcopy(part)
    gpus = [torch.cuda.current_device()] if device == "cuda" else []
    try:
        with torch.random.fork_rng(gpus), torch.no_grad():
            return call(part.to(device) if isinstance(part, torch.nn.Module) else part, device)
    except Exception as error:  # A part may refuse its input in any way.
        return error

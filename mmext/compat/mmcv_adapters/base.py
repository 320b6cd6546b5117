"""What an adapter is, and the table of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Args = tuple[Any, ...]
Outputs = tuple[Tensor, ...]
Written = tuple[Args, dict[str, Any]]


@dataclass
class Call:
    """One of MMCV's calls, translated to mmext's operator.

    Attributes:
        args: The operator's arguments.
        buffers: For each of its outputs, the tensor that MMCV fills, or a list of those that make
            it up along dimension 1. None where MMCV returns the one output.
    """

    args: Args
    buffers: Sequence[Tensor | list[Tensor]] | None = None

    def outputs(self, result: Any) -> Outputs:
        """The operator's outputs, once MMCV's function has returned ``result``."""
        if self.buffers is None:
            return (result,)
        return tuple(torch.cat(b, 1) if isinstance(b, list) else b for b in self.buffers)

    def write_back(self, outputs: Outputs) -> Tensor | None:
        """Put ``outputs`` where MMCV's caller looks for them, and give the function's result."""
        if self.buffers is None:
            return outputs[0]
        for buffer, output in zip(self.buffers, outputs, strict=True):
            if isinstance(buffer, list):
                for part, values in zip(buffer, output.chunk(len(buffer), 1), strict=True):
                    part.copy_(values)
            elif buffer.numel():
                buffer.copy_(output)
        return None


class CallAdapter(NamedTuple):
    """How one function of MMCV's maps to one direction of an operator of mmext's.

    Attributes:
        operator: The name of mmext's operator.
        direction: ``'forward'`` or ``'backward'``.
        read: From the arguments of MMCV's function, the :class:`Call`. It must be cheap.
        write: From the operator's arguments, those of MMCV's function, with fresh buffers.
    """

    operator: str
    direction: str
    read: Callable[..., Call]
    write: Callable[..., Written]


ADAPTERS: dict[str, CallAdapter] = {}


def direction_of(function: str) -> Any:
    return "backward" if "_backward" in function else "forward"


def adapter(function: str, operator: str, read: Callable[..., Call]) -> Callable[..., Any]:
    """Register the decorated function as the ``write`` of ``function``'s adapter."""

    def register(write: Callable[..., Written]) -> Callable[..., Written]:
        ADAPTERS[function] = CallAdapter(operator, direction_of(function), read, write)
        return write

    return register

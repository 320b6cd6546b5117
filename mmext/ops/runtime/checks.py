"""The one form of an operator's errors: ``<op>: <argument> must be <expected>, got <what came>``.

Checks are written as ``if wrong: raise ...``, so that a valid call builds no message.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# In the order of Type in csrc/common/entry.h.
FLOATING = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INT32_MAX = 2**31 - 1


class ArgumentError(Exception):
    """Leaves an operator as ``kind``, with the operator's name before its message."""

    def __init__(self, message: str, kind: type[Exception] = ValueError) -> None:
        super().__init__(message)
        self.kind = kind


def show(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Sequence):
        return f"[{', '.join(map(show, value))}]"
    return f"{value:g}" if isinstance(value, float) else str(value)


def bad_value(argument: str, expected: str, got: Any) -> ArgumentError:
    return ArgumentError(f"{argument} must be {expected}, got {show(got)}")


def bad_type(argument: str, expected: str, tensor: Tensor) -> ArgumentError:
    return ArgumentError(f"{argument} must be {expected}, got {tensor.dtype}", TypeError)


def expect_floating(argument: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOATING:
        raise bad_type(argument, "float32, float64, float16 or bfloat16", tensor)


def expect_integers(argument: str, tensor: Tensor, *, or_bool: bool = False) -> None:
    dtype = tensor.dtype
    if dtype.is_floating_point or dtype.is_complex or (dtype == torch.bool and not or_bool):
        raise bad_type(argument, "of an integer type", tensor)


def expect_int32(argument: str, tensor: Tensor) -> None:
    if tensor.dtype != torch.int32:
        raise bad_type(argument, "int32", tensor)


def expect_shape(argument: str, tensor: Tensor, shape: tuple[int, ...], meaning: str = "") -> None:
    if tensor.shape != shape:
        raise bad_value(argument, f"of shape {show(shape)}{meaning}", tensor.shape)


def expect_rows(argument: str, tensor: Tensor, columns: int, fields: str) -> int:
    """A floating ``[N, columns]``. Returns N."""
    shape = tensor.shape
    if len(shape) != 2 or shape[1] != columns:
        raise bad_value(argument, f"of shape [N, {columns}] ({fields})", shape)
    expect_floating(argument, tensor)
    return shape[0]


def expect_positive(argument: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise bad_value(argument, "positive and finite", value)


def expect_not_negative(argument: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise bad_value(argument, "finite, and 0 or more", value)


def expect_choice(argument: str, value: str, *choices: str) -> None:
    if value not in choices:
        *first, last = map(repr, choices)
        raise bad_value(argument, f"{', '.join(first)} or {last}", f"'{value}'")

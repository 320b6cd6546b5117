"""The lengths that a convolution and its transpose give, along one axis.

A kernel spans ``K = (kernel_size - 1) * dilation + 1`` cells, and an input of length L gives
``(L + left + right - K) // stride + 1`` outputs. A padding's name sets ``left`` and ``right``:

- ``'valid'``: 0 and 0.
- ``'full'``: K - 1 and K - 1.
- ``'causal'``: K - 1 and 0.
- ``'same'``: the least total that gives ``ceil(L / stride)`` outputs, split evenly.

Lengths are at least 1. Every function raises ``ValueError`` on a bad argument.
"""

import operator
from collections.abc import Sequence
from typing import Any

PADDINGS = ("valid", "same", "full", "causal")
SIDES = ("right", "left")
_POLICIES = ("min", "max", "nearest")


def conv_padding(
    input_length: int,
    kernel_size: int,
    padding: str,
    stride: int = 1,
    dilation: int = 1,
    *,
    extra: str = "right",
) -> tuple[int, int]:
    """Give the cells ``(left, right)`` that a padding adds to the input.

    Args:
        input_length: Cells of the input.
        kernel_size: Taps of the kernel.
        padding: ``'valid'``, ``'same'``, ``'full'`` or ``'causal'``.
        stride: Cells from one window to the next.
        dilation: Cells from one tap to the next.
        extra: The side that gets the odd cell of ``'same'``: ``'right'``, as in TensorFlow and
            PyTorch, or ``'left'``.
    """
    name = "conv_padding"
    length = check_integer(name, "input_length", input_length)
    span, stride = _window(name, kernel_size, padding, stride, dilation)
    check_choice(name, "extra", extra, SIDES)
    total = _total_padding(length, span, padding, stride)
    if padding == "causal":
        return total, 0
    half = total // 2
    return (half, total - half) if extra == "right" else (total - half, half)


def conv_output_length(
    input_length: int, kernel_size: int, padding: str, stride: int = 1, dilation: int = 1
) -> int:
    """Give the length of a convolution's output. The arguments are those of `conv_padding`.

    Like torch, it refuses an input that the kernel does not fit, which only ``'valid'`` can have.
    """
    name = "conv_output_length"
    length = check_integer(name, "input_length", input_length)
    span, stride = _window(name, kernel_size, padding, stride, dilation)
    padded = length + _total_padding(length, span, padding, stride)
    if padded < span:
        raise ValueError(
            f"{name}: with padding={padding!r}, input_length must be at least the {span} cells "
            f"that the kernel spans, got {length}."
        )
    return (padded - span) // stride + 1


def conv_input_length_range(
    output_length: int, kernel_size: int, padding: str, stride: int = 1, dilation: int = 1
) -> range:
    """Give every input length for which `conv_output_length` is ``output_length``.

    There are ``stride`` of them. Only ``'full'`` can have fewer, or none, since it makes several
    outputs of even one cell.
    """
    name = "conv_input_length_range"
    length = check_integer(name, "output_length", output_length)
    span, stride = _window(name, kernel_size, padding, stride, dilation)
    least, most = _input_bounds(length, span, padding, stride)
    return range(least, most + 1)


def conv_input_length(
    output_length: int,
    kernel_size: int,
    padding: str,
    stride: int = 1,
    dilation: int = 1,
    policy: str = "nearest",
) -> int:
    """Pick one length from `conv_input_length_range`, which must not be empty.

    ``policy`` is ``'min'``, ``'max'`` or ``'nearest'``. The last is the length closest to
    ``output_length * stride``, except that for ``'full'`` it is the least.
    """
    name = "conv_input_length"
    check_choice(name, "policy", policy, _POLICIES)
    lengths = _choices(name, "output_length", output_length, kernel_size, padding, stride, dilation)
    return lengths[policy]


def deconv_output_length(
    input_length: int,
    kernel_size: int,
    padding: str,
    stride: int = 1,
    dilation: int = 1,
    output_padding: int | None = None,
) -> int:
    """Give the length of a transposed convolution's output.

    It is a length that the convolution with these settings maps to ``input_length``: the least
    plus ``output_padding``, which is below ``stride``, or the ``'nearest'`` one if that is None.
    """
    name = "deconv_output_length"
    lengths = _choices(name, "input_length", input_length, kernel_size, padding, stride, dilation)
    if output_padding is None:
        return lengths["nearest"]
    length = lengths["min"] + check_integer(name, "output_padding", output_padding, least=0)
    if length > lengths["max"]:
        raise ValueError(
            f"{name}: output_padding must be at most {lengths['max'] - lengths['min']} with "
            f"stride={stride} and input_length={input_length}, got {output_padding}."
        )
    return length


def check_integer(name: str, argument: str, value: Any, least: int = 1) -> int:
    """Give ``value`` as an ``int``. NumPy's integers pass; floats and booleans do not."""
    try:
        # Converting a size that torch.compile holds as a symbol would tie the graph to its value.
        number = value if isinstance(value, int) else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < least:
        raise ValueError(
            f"{name}: {argument} must be an integer of at least {least}, got {value!r}."
        )
    return number


def check_choice(name: str, argument: str, value: object, choices: Sequence[str]) -> None:
    """Refuse a value that is not among ``choices``."""
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name}: {argument} must be one of {listed}, got {value!r}.")


def _window(
    name: str, kernel_size: int, padding: str, stride: int, dilation: int
) -> tuple[int, int]:
    """Check the settings, and give the kernel's span and the stride."""
    check_choice(name, "padding", padding, PADDINGS)
    gaps = check_integer(name, "kernel_size", kernel_size) - 1
    span = gaps * check_integer(name, "dilation", dilation) + 1
    return span, check_integer(name, "stride", stride)


def _total_padding(length: int, span: int, padding: str, stride: int) -> int:
    if padding == "same":
        last_window = (length - 1) // stride * stride
        return max(last_window + span - length, 0)
    return {"valid": 0, "causal": span - 1, "full": 2 * (span - 1)}[padding]


def _input_bounds(outputs: int, span: int, padding: str, stride: int) -> tuple[int, int]:
    """Give the least and the greatest input length. They cross if there is none."""
    # The last window covers `span` cells from its start, and the next would start a stride on.
    reach = {"valid": span, "same": 1, "causal": 1, "full": 2 - span}[padding]
    least = (outputs - 1) * stride + reach
    return max(least, 1), least + stride - 1


def _choices(
    name: str,
    argument: str,
    outputs: int,
    kernel_size: int,
    padding: str,
    stride: int,
    dilation: int,
) -> dict[str, int]:
    """Check the arguments, and give the input length that each policy picks."""
    outputs = check_integer(name, argument, outputs)
    span, stride = _window(name, kernel_size, padding, stride, dilation)
    least, most = _input_bounds(outputs, span, padding, stride)
    if most < least:
        fewest = conv_output_length(1, kernel_size, padding, stride, dilation)
        raise ValueError(
            f"{name}: {argument} must be at least {fewest}, which a convolution with "
            f"padding={padding!r} makes of one cell, got {outputs}."
        )
    nearest = least if padding == "full" else max(least, outputs * stride)
    return {"min": least, "max": most, "nearest": nearest}

"""The lengths that a convolution and its transpose give, along one axis.

A kernel spans ``K = (kernel_size - 1) * dilation + 1`` cells, and an input of length L gives
``(L + left + right - K) // stride + 1`` outputs. A padding's name sets ``left`` and ``right``:

- ``'valid'``: 0 and 0.
- ``'full'``: K - 1 and K - 1.
- ``'causal'``: K - 1 and 0.
- ``'same'``: the least total that gives ``ceil(L / stride)`` outputs, split evenly.

Lengths are at least 1. Every function raises ``ValueError`` on a bad argument.
"""

from .arguments import check_choice, check_integer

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
    """Compute the padding of one axis of a convolution's input.

    Args:
        input_length: The input's length.
        kernel_size: The kernel's size.
        padding: ``'valid'``, ``'same'``, ``'full'`` or ``'causal'``.
        stride: The convolution's stride.
        dilation: The spacing of the kernel's elements.
        extra: The side that gets the odd cell of ``'same'``: ``'right'``, as in TensorFlow and
            PyTorch, or ``'left'``.

    Returns:
        The cells ``(left, right)`` to add.

    Example:
        >>> conv_padding(8, kernel_size=3, padding="same", stride=2)
        (0, 1)
    """
    name = "conv_padding"
    length = check_integer(name, "input_length", input_length)
    span, stride = _kernel_span(name, kernel_size, padding, stride, dilation)
    check_choice(name, "extra", extra, SIDES)
    total = _total_padding(length, span, padding, stride)
    if padding == "causal":
        return total, 0
    half = total // 2
    return (half, total - half) if extra == "right" else (total - half, half)


def conv_output_length(
    input_length: int, kernel_size: int, padding: str, stride: int = 1, dilation: int = 1
) -> int:
    """Compute the length of a convolution's output along one axis.

    Args:
        input_length: The input's length, before padding.
        kernel_size: The kernel's size.
        padding: ``'valid'``, ``'same'``, ``'full'`` or ``'causal'``.
        stride: The convolution's stride.
        dilation: The spacing of the kernel's elements.

    Returns:
        The output's length.

    Raises:
        ValueError: The kernel does not fit the input, which can happen only with ``'valid'``.

    Example:
        >>> conv_output_length(8, kernel_size=3, padding="valid", stride=2)
        3
    """
    name = "conv_output_length"
    length = check_integer(name, "input_length", input_length)
    span, stride = _kernel_span(name, kernel_size, padding, stride, dilation)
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
    """Find every input length for which :func:`conv_output_length` is ``output_length``.

    Args:
        output_length: The output's length.
        kernel_size: The kernel's size.
        padding: ``'valid'``, ``'same'``, ``'full'`` or ``'causal'``.
        stride: The convolution's stride.
        dilation: The spacing of the kernel's elements.

    Returns:
        ``stride`` lengths. Only ``'full'`` can have fewer, or none, since it makes several outputs
        of even one cell.

    Example:
        >>> list(conv_input_length_range(3, kernel_size=3, padding="valid", stride=2))
        [7, 8]
    """
    name = "conv_input_length_range"
    length = check_integer(name, "output_length", output_length)
    span, stride = _kernel_span(name, kernel_size, padding, stride, dilation)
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
    """Pick one length from :func:`conv_input_length_range`, which must not be empty.

    Args:
        output_length: The output's length.
        kernel_size: The kernel's size.
        padding: ``'valid'``, ``'same'``, ``'full'`` or ``'causal'``.
        stride: The convolution's stride.
        dilation: The spacing of the kernel's elements.
        policy: ``'min'``, ``'max'`` or ``'nearest'``. The last is the length closest to
            ``output_length * stride``, except that for ``'full'`` it is the least.

    Returns:
        The input's length, before padding.

    Example:
        >>> conv_input_length(4, kernel_size=3, padding="same", stride=2)
        8
    """
    name = "conv_input_length"
    check_choice(name, "policy", policy, _POLICIES)
    lengths = _lengths_by_policy(
        name, "output_length", output_length, kernel_size, padding, stride, dilation
    )
    return lengths[policy]


def deconv_output_length(
    input_length: int,
    kernel_size: int,
    padding: str,
    stride: int = 1,
    dilation: int = 1,
    output_padding: int | None = None,
) -> int:
    """Compute the length of a transposed convolution's output along one axis.

    Args:
        input_length: The length of the transposed convolution's input.
        kernel_size: The kernel's size.
        padding: ``'valid'``, ``'same'``, ``'full'`` or ``'causal'``.
        stride: The convolution's stride.
        dilation: The spacing of the kernel's elements.
        output_padding: What is added to the least possible length, below ``stride``. With None the
            length is the ``'nearest'`` of :func:`conv_input_length`.

    Returns:
        A length that the ordinary convolution with these settings maps to ``input_length``.

    Example:
        >>> deconv_output_length(4, kernel_size=3, padding="same", stride=2, output_padding=0)
        7
    """
    name = "deconv_output_length"
    lengths = _lengths_by_policy(
        name, "input_length", input_length, kernel_size, padding, stride, dilation
    )
    if output_padding is None:
        return lengths["nearest"]
    length = lengths["min"] + check_integer(name, "output_padding", output_padding, least=0)
    if length > lengths["max"]:
        raise ValueError(
            f"{name}: output_padding must be at most {lengths['max'] - lengths['min']} with "
            f"stride={stride} and input_length={input_length}, got {output_padding}."
        )
    return length


def _kernel_span(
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


def _lengths_by_policy(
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
    span, stride = _kernel_span(name, kernel_size, padding, stride, dilation)
    least, most = _input_bounds(outputs, span, padding, stride)
    if most < least:
        fewest = conv_output_length(1, kernel_size, padding, stride, dilation)
        raise ValueError(
            f"{name}: {argument} must be at least {fewest}, which a convolution with "
            f"padding={padding!r} makes of one cell, got {outputs}."
        )
    nearest = least if padding == "full" else max(least, outputs * stride)
    return {"min": least, "max": most, "nearest": nearest}

"""A convolution's settings, checked and taken one axis at a time."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from mmext.utils import conv_input_length_range, conv_padding, deconv_output_length
from mmext.utils.arguments import check_choice, check_integer
from mmext.utils.conv_arithmetic import PADDINGS

Size = int | Sequence[int]
Padding = int | str | Sequence[int | str]


class Axis(NamedTuple):
    """The arithmetic of one axis. A padding that is a number has torch's meaning."""

    kernel_size: int
    padding: int | str
    stride: int
    dilation: int

    def margins(self, length: int, extra: str) -> tuple[int, int]:
        """Give the cells that go before and after an input of this length."""
        size, padding, stride, dilation = self
        if isinstance(padding, str):
            return conv_padding(length, size, padding, stride, dilation, extra=extra)
        return padding, padding

    def covered(self, windows: int) -> int:
        """Give the cells from the start of the first window to the end of the last."""
        return (windows - 1) * self.stride + (self.kernel_size - 1) * self.dilation + 1

    def input_lengths(self, windows: int) -> range:
        """Give the input lengths that have this many windows."""
        size, padding, stride, dilation = self
        if isinstance(padding, str):
            return conv_input_length_range(windows, size, padding, stride, dilation)
        least = self.covered(windows) - 2 * padding
        return range(max(least, 1), least + stride)

    def transposed_length(self, length: int, output_padding: int | None) -> int:
        """Give the length that the transposed convolution makes of ``length``."""
        size, padding, stride, dilation = self
        if isinstance(padding, str):
            return deconv_output_length(length, size, padding, stride, dilation, output_padding)
        return self.covered(length) - 2 * padding + (output_padding or 0)


def axes_of(conv: Any) -> list[Axis]:
    """Read a layer's settings as they are now, since model surgery may have changed them."""
    rank = len(conv.kernel_size)
    paddings = (conv.padding,) * rank if isinstance(conv.padding, str) else conv.padding
    settings = zip(conv.kernel_size, paddings, conv.stride, conv.dilation, strict=True)
    return [Axis(*axis) for axis in settings]


def check_sizes(
    name: str, argument: str, value: Size, rank: int, least: int = 1
) -> tuple[int, ...]:
    """Give an integer for each axis."""
    entries = _per_axis(name, argument, value, rank)
    return tuple(check_integer(name, argument, entry, least) for entry in entries)


def check_padding(name: str, padding: Padding, rank: int) -> Any:
    """Give a single name as it is, as torch keeps it, and else a name or number for each axis."""
    entries = []
    for entry in _per_axis(name, "padding", padding, rank):
        if isinstance(entry, str):
            check_choice(name, "padding", entry, PADDINGS)
        else:
            entry = check_integer(name, "padding", entry, least=0)
        entries.append(entry)
    return padding if isinstance(padding, str) else tuple(entries)


def spatial_size(name: str, input: Tensor, rank: int) -> Sequence[int]:
    """Give the lengths of the axes that are convolved."""
    if input.dim() not in (rank + 1, rank + 2) or any(n == 0 for n in input.shape[-rank:]):
        axes = ("L", "H, W", "D, H, W")[rank - 1]
        raise ValueError(
            f"{name}: input must be [B, C, {axes}] or [C, {axes}], with at least one cell, "
            f"got {list(input.shape)}."
        )
    return input.shape[-rank:]


def _per_axis(name: str, argument: str, value: Any, rank: int) -> tuple[Any, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str)
    entries = tuple(value) if several else (value,) * rank
    if len(entries) != rank:
        raise ValueError(
            f"{name}: {argument} must be one value, or {rank} with one for each axis, "
            f"got {value!r}."
        )
    return entries

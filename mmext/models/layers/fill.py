"""Padding of any width, with any fill."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

FILLS = ("zeros", "constant", "reflect", "replicate", "circular")


def pad(
    x: Tensor, margins: Sequence[tuple[int, int]], fill: str = "zeros", value: float = 0.0
) -> Tensor:
    """Add ``(before, after)`` cells to each of the last axes of ``x``.

    Where a margin is wider than ``x``, the reflection or the wrapping repeats, as in ``numpy.pad``.
    With a constant fill, a negative margin cuts cells off.
    """
    widths = [width for margin in reversed(margins) for width in margin]
    if all(width == 0 for width in widths):
        return x
    if fill in ("zeros", "constant"):
        return F.pad(x, widths, value=value)
    dims = range(-len(margins), 0)
    narrow = all(max(margins[dim]) < x.size(dim) for dim in dims)
    if narrow or fill == "replicate":
        return F.pad(x, widths, mode=fill)
    # torch reflects or wraps only once.
    for dim in dims:
        x = x.index_select(dim, _sources(x.size(dim), margins[dim], fill, x.device))
    return x


def _sources(length: int, margin: tuple[int, int], fill: str, device: torch.device) -> Tensor:
    """Give the cell of the input that each cell of the padded axis copies."""
    cells = torch.arange(-margin[0], length + margin[1], device=device)
    if fill == "circular" or length == 1:
        return cells % length
    period = 2 * (length - 1)
    return torch.minimum(cells % period, -cells % period)

"""Sizes and memory layouts of feature maps, as the kernels read them."""

from collections.abc import Sequence

import torch
from torch import Tensor

Size = int | Sequence[int]


def pairs(name: str, **sizes: Size) -> list[tuple[int, ...]]:
    """Each size as ``(height, width)``. ``name`` is the caller's, for the error."""
    result: list[tuple[int, ...]] = []
    for argument, size in sizes.items():
        both = tuple(size) if isinstance(size, (list, tuple)) else (size, size)
        if len(both) != 2 or not all(hasattr(side, "__index__") for side in both):
            raise ValueError(f"{name}: {argument} must be one integer or two, got {size!r}")
        result.append(both)
    return result


def is_channels_last(features: Tensor) -> bool:
    """A map that is both channels-last and planar counts as planar."""
    last = features.is_contiguous(memory_format=torch.channels_last)
    return last and not features.is_contiguous()


def empty_map(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)

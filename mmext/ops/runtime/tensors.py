"""Making tensors in the types and layouts that the kernels take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .layouts import is_channels_last
from .library import LIBRARY, Entry

PLANAR, CHANNELS_LAST = torch.contiguous_format, torch.channels_last

_TRANSPOSE = Entry("transpose")
_LEAST_HUGE_BYTES = 4 << 20


def compute_type(first: Tensor, second: Tensor | None = None) -> torch.dtype:
    """float64 if either tensor is, and otherwise float32."""
    wide = first.dtype is torch.float64 or (second is not None and second.dtype is torch.float64)
    return torch.float64 if wide else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As ``tensor.to(dtype)``, which takes a microsecond to do nothing."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor itself if it is already contiguous and of this type."""
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def new_tensor(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """As ``like.new_empty``, with at least one size."""
    tensor = like.new_empty(*shape) if dtype is None else like.new_empty(*shape, dtype=dtype)
    return tensor if tensor.nbytes < _LEAST_HUGE_BYTES else _with_huge_pages(tensor)


def new_map(
    like: Tensor,
    shape: Sequence[int],
    layout: torch.memory_format,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """An empty tensor of four dimensions, on the device of ``like`` and by default of its type."""
    dtype = dtype or like.dtype
    sizes = tuple(shape)
    return _with_huge_pages(
        torch.empty(*sizes, dtype=dtype, device=like.device, memory_format=layout)
    )


def _with_huge_pages(tensor: Tensor) -> Tensor:
    if tensor.nbytes >= _LEAST_HUGE_BYTES and tensor.is_cpu:
        LIBRARY.mmext_advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def layout_of(features: Tensor) -> torch.memory_format:
    return CHANNELS_LAST if is_channels_last(features) else PLANAR


def transpose(source: Tensor, count: int, rows: int, columns: int, target: Tensor) -> None:
    """Transpose each of ``count`` dense matrices of float32 or float64, on the CPU."""
    _TRANSPOSE(source, source, count, rows, columns, target, on_cpu=True)


def copy_map(target: Tensor, source: Tensor) -> Tensor:
    """As ``target.copy_(source)``, and faster where only their layouts differ."""
    if source.is_cpu and target.dtype is source.dtype is compute_type(source):
        images, channels, height, width = source.shape
        if source.is_contiguous():
            if is_channels_last(target):
                transpose(source, images, channels, height * width, target)
                return target
        elif source.is_contiguous(memory_format=CHANNELS_LAST) and target.is_contiguous():
            transpose(source, images, height * width, channels, target)
            return target
    return target.copy_(source)


def as_map(tensor: Tensor, dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    """The tensor itself if it is already dense in this type and layout."""
    if tensor.dtype is dtype and tensor.is_contiguous(memory_format=layout):
        return tensor
    return copy_map(new_map(tensor, tensor.shape, layout, dtype), tensor)

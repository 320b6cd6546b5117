"""Both passes on a GPU.

Our kernels do im2col or col2im on a bounded chunk of columns, and torch's batched product, which is
cuBLAS, multiplies it with each group's filters.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.library import GPU_ON_HOST, Entry
from ...runtime.tensors import compute_type, new_tensor
from .checks import Layout
from .slabs import Maps, slabs

_STEP = Entry("deform_conv_gpu_step")
_GATHER, _DIFFERENTIATE, _LIST_CORNERS, _ADD_CORNERS = range(4)
# On the host the buffers are small, so that the tests' small calls cross their limits.
_BUFFER_ELEMENTS = 1 << (11 if GPU_ON_HOST else 25)
# The list of corners, with its sort, takes up to this many elements' room for each point.
_ROOM_PER_POINT = 32


class _Chunk(NamedTuple):
    """Output pixels of a slab from ``first`` on. Both tensors are ``[groups, pixels, a part]``."""

    layout: Layout
    slab: Maps
    first: int
    columns: Tensor
    rows: Tensor

    def run(self, step: int, corners: tuple[Tensor | None, ...] = (None, None, None)) -> None:
        span = (self.first, self.columns.shape[1])
        _STEP(self.columns, step, *self.layout, *self.slab.words, *span, self.columns, *corners)


def forward(layout: Layout, maps: Maps, weight: Tensor, bias: Tensor | None) -> None:
    columns, filters = _new_columns(layout, maps.input), _by_group(layout, weight).transpose(1, 2)
    for slab in slabs(layout, maps, columns.dtype, _BUFFER_ELEMENTS):
        for chunk in _chunks(layout, slab, slab.output, columns):
            chunk.run(_GATHER)
            torch.bmm(chunk.columns, filters, out=chunk.rows)
        if bias is not None:
            slab.output.add_(bias.view(-1, 1, 1))


def backward(
    layout: Layout, maps: Maps, weight: Tensor | None, wants_weight: bool, wants_bias: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Fill in the maps' gradients, which need ``weight``, and return the weight's and bias's."""
    columns, sum_type = _new_columns(layout, maps.input), compute_type(maps.input)
    filters = None if weight is None else _by_group(layout, weight)
    shape = (layout.groups, layout.filters // layout.groups, columns.shape[2])
    sums = columns.new_zeros(shape, dtype=sum_type) if wants_weight else None
    grad_bias = columns.new_zeros(layout.filters, dtype=sum_type) if wants_bias else None
    for slab in slabs(layout, maps, columns.dtype, _BUFFER_ELEMENTS):
        if slab.grad_input is not None:
            slab.grad_input.zero_()
        for chunk in _chunks(layout, slab, slab.grad_output, columns):
            if filters is not None:
                torch.bmm(chunk.rows, filters, out=chunk.columns)
                _empty_columns(chunk)
            if sums is not None:
                chunk.run(_GATHER)
                sums.add_(torch.bmm(chunk.rows.transpose(1, 2), chunk.columns))
        if grad_bias is not None:
            grad_bias.add_(slab.grad_output.sum((0, 2, 3), dtype=sum_type))
    if sums is None:
        return None, grad_bias
    by_tap = sums.view(layout.filters, layout.kernel_h, layout.kernel_w, -1)
    return new_tensor(sums, *layout.weight_shape).copy_(by_tap.permute(0, 3, 1, 2)), grad_bias


def _new_columns(layout: Layout, input: Tensor) -> Tensor:
    per_pixel = layout.taps * max(layout.channels, _ROOM_PER_POINT * layout.deform_groups)
    rows = min(input.shape[0] * layout.pixels, max(1, _BUFFER_ELEMENTS // per_pixel))
    return new_tensor(input, rows, layout.groups, layout.taps * layout.channels // layout.groups)


def _by_group(layout: Layout, weight: Tensor) -> Tensor:
    """``[groups, filters / groups, taps * channels / groups]``, in the order of the columns."""
    by_tap = weight.permute(0, 2, 3, 1).contiguous()
    return by_tap.view(layout.groups, layout.filters // layout.groups, -1)


def _chunks(layout: Layout, slab: Maps, features: Tensor, columns: Tensor) -> Iterator[_Chunk]:
    """``features`` is the slab's output, or its gradient."""
    pixels, step = features.shape[0] * layout.pixels, columns.shape[0]
    rows = features.permute(0, 2, 3, 1).view(pixels, layout.groups, -1)
    for first in range(0, pixels, step):
        part = rows[first : first + step].transpose(0, 1)
        yield _Chunk(layout, slab, first, columns[: part.shape[1]].transpose(0, 1), part)


def _empty_columns(chunk: _Chunk) -> None:
    """Pass the gradient in the columns on to the maps."""
    layout, slab = chunk.layout, chunk.slab
    if slab.grad_input is not None and torch.are_deterministic_algorithms_enabled():
        count = 4 * chunk.columns.shape[1] * layout.taps * layout.deform_groups
        weights = new_tensor(slab.grad_input, count)
        targets = new_tensor(weights, count, dtype=torch.int64)
        chunk.run(_LIST_CORNERS, (targets, weights, None))
        targets, order = targets.sort(stable=True)
        chunk.run(_ADD_CORNERS, (targets, weights, order))
        slab = slab._replace(grad_input=None)
    if any(grad is not None for grad in (slab.grad_input, slab.grad_offset, slab.grad_mask)):
        chunk._replace(slab=slab).run(_DIFFERENTIATE)

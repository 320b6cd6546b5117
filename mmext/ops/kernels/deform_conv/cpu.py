"""Both passes on a CPU, where the kernels sample and multiply tile by tile."""

import torch
from torch import Tensor

from ...runtime.library import Entry
from ...runtime.tensors import compute_type, dense, new_tensor
from .checks import Layout
from .slabs import Maps, slabs

_FORWARD = Entry("deform_conv_cpu")
_BACKWARD = Entry("deform_conv_cpu_backward")
_UNPACK = Entry("deform_conv_cpu_unpack")
_SLAB_ELEMENTS = 1 << 21


def forward(layout: Layout, maps: Maps, weight: Tensor, bias: Tensor | None) -> None:
    dtype = compute_type(maps.input)
    weight, bias = dense(weight, dtype), None if bias is None else dense(bias, dtype)
    for slab in slabs(layout, maps, dtype, _SLAB_ELEMENTS):
        _FORWARD(weight, *layout, *slab.words, weight, bias)


def backward(
    layout: Layout, maps: Maps, weight: Tensor | None, wants_weight: bool, wants_bias: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Fill in the maps' gradients, which need ``weight``, and return the weight's and bias's."""
    input, dtype = maps.input, compute_type(maps.input)
    weight = None if weight is None else dense(weight, dtype)
    sums = new_tensor(input, *layout.weight_shape, dtype=dtype).zero_() if wants_weight else None
    # In float64, since one running sum takes every pixel of the batch.
    grad_bias = input.new_zeros(layout.filters, dtype=torch.float64) if wants_bias else None
    for slab in slabs(layout, maps, dtype, _SLAB_ELEMENTS):
        _BACKWARD(slab.input, *layout, *slab.words, weight, sums, grad_bias)
    if sums is None:
        return None, grad_bias
    grad_weight = new_tensor(sums, *layout.weight_shape)
    _UNPACK(sums, *layout, sums, grad_weight)
    return grad_weight, grad_bias

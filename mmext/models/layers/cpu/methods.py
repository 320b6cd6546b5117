"""Which calls mmext's layer kernels take, and by which method."""

from typing import Any

import torch
from torch import Tensor, nn

from mmext.models.tracing import is_traced, is_transformed
from mmext.ops import instruction_set
from mmext.ops.specs.convolution import Geometry

# Below these, Winograd's transforms take as long as its products save.
_LEAST_WINOGRAD_CHANNELS = 8
_LEAST_WINOGRAD_CELLS = 32
# A wider window, or one on as few channels as a stem's, is packed in pieces too short to pay.
_GREATEST_DIRECT_SIDE, _LEAST_DIRECT_CHANNELS = 3, 12
# A subclass, such as a quantised or a sharded weight, may have no plain memory.
_PLAIN = (Tensor, nn.Parameter)


def is_fast_on_this_cpu() -> bool:
    """Whether the kernels were seen to beat torch's: with AVX2 or AVX-512."""
    return instruction_set() != "baseline"


def is_plain_cpu_call(input: Any, *others: Tensor | None) -> bool:
    """Whether this is an eager call on a CPU, with all tensors in float32 or all in float64."""
    # Under torch.fx the input is no tensor.
    if is_traced() or not _is_plain(input) or not input.numel():
        return False
    if is_transformed() or torch.is_autocast_enabled("cpu"):
        return False
    dtype = input.dtype
    for other in others:
        if other is not None and not (_is_plain(other) and other.dtype is dtype):
            return False
    return dtype is torch.float32 or dtype is torch.float64


def _is_plain(x: Any) -> bool:
    return type(x) in _PLAIN and x.is_cpu and x.layout is torch.strided and not x.is_nested


def same_on_both_axes(size: Any) -> int | None:
    """The one number of a layer's size, stride, padding or dilation, if it has only one."""
    if isinstance(size, (tuple, list)) and len(size) in (1, 2) and size[0] == size[-1]:
        size = size[0]
    return size if type(size) is int else None


def geometry_of(conv: Any) -> Geometry | None:
    """A convolution's geometry, if it has a square window that the kernels can slide."""
    side, stride, padding = map(same_on_both_axes, (conv.kernel_size, conv.stride, conv.padding))
    if side is None or stride is None or padding is None or padding >= side:
        return None
    if conv.padding_mode != "zeros" or conv.dilation != (1, 1):
        return None
    return [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], conv.groups


def choose_method(
    input: Tensor, weight: Tensor, geometry: Geometry, winograd: bool, direct: bool
) -> str | None:
    """The fastest allowed method for a square window on a channels-last map, or None for torch's.

    The batch's size has no say, so an image's result does not depend on its neighbours.
    """
    (_, channels, height, width), (filters, depth, side, _) = input.shape, weight.shape
    stride, padding, groups = geometry[0][0], geometry[1][0], geometry[5]
    if depth * groups != channels or min(height, width) + 2 * padding < side:
        return None  # A wrong input gets torch's own error.
    if groups > 1:
        return "depthwise" if direct and groups == channels == filters else None
    large = channels >= _LEAST_WINOGRAD_CHANNELS and height * width >= _LEAST_WINOGRAD_CELLS
    if winograd and large and (side, stride, padding) == (3, 1, 1):
        return "winograd"
    pays = side == 1 or (side <= _GREATEST_DIRECT_SIDE and channels >= _LEAST_DIRECT_CHANNELS)
    return "direct" if direct and pays else None

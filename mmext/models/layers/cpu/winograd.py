"""3x3 convolution with a quarter of the multiplications, from the kernels in ``csrc/winograd``.

Stride and padding are 1. Maps may have any layout, and results are channels-last. They do not
depend on the thread count, nor an image's on the rest of its batch.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry, register_flop_formula

from mmext.ops import instruction_set

_CONVOLVE = torch.ops.mmext_layers.winograd_convolution.default
_WEIGHT_GRADIENT = torch.ops.mmext_layers.winograd_convolution_backward_weight.default

# Below these the transforms take as long as the products save.
_LEAST_CHANNELS = 32
_LEAST_CELLS_PER_CHANNEL = 2


def is_fast_on_this_cpu() -> bool:
    """Whether the kernels were seen to beat torch's convolution: with AVX2 or AVX-512."""
    return instruction_set() != "baseline"


def is_faster(input: Tensor, weight: Tensor) -> bool:
    """Whether a convolution is large enough to gain."""
    narrow, wide = sorted(weight.shape[:2])
    enough = input.shape[2:].numel() >= _LEAST_CELLS_PER_CHANNEL * wide
    return narrow >= _LEAST_CHANNELS and enough and input.numel() > 0


def convolve(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Give ``conv2d(input, weight, bias, padding=1)``, without a gradient."""
    return _CONVOLVE(input, weight, bias)


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """Give the gradient of :func:`convolve`'s input from that of its result."""
    return convolve(grad, weight.transpose(0, 1).flip(2, 3), None)


def weight_gradient(grad: Tensor, input: Tensor) -> Tensor:
    """Give the gradient of :func:`convolve`'s weight from that of its result."""
    return _WEIGHT_GRADIENT(grad, input)


# FlopCounterMode gets the plain convolution's count, so that a model's is the same on any machine.
@register_flop_formula(_CONVOLVE.overloadpacket)
def _convolution_flops(input: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * 9 * input.numel() * weight[0]


@register_flop_formula(_WEIGHT_GRADIENT.overloadpacket)
def _weight_gradient_flops(grad: torch.Size, input: torch.Size, **_: Any) -> int:
    return 2 * 9 * input.numel() * grad[1]


# torch 2.4 files a formula under the overload, and looks for it under the operator.
for _overload in flop_registry.keys() & {_CONVOLVE, _WEIGHT_GRADIENT}:
    flop_registry[_overload.overloadpacket] = flop_registry[_overload]

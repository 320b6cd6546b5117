"""The specs by which the hooks time and check the faster convolutions."""

import math
from typing import Any

from torch import Tensor

from mmext.ops.runtime.registry import register_internal
from mmext.ops.spec import Outputs
from mmext.ops.specs.convolution import backward_spec, forward_spec, only_wanted

from . import sparse_grad, winograd


def _winograd(input: Tensor, weight: Tensor, bias: Tensor | None, _: Any) -> Tensor:
    return winograd.convolve(input, weight, bias)


def _winograd_backward(grad: Tensor, input: Tensor, weight: Tensor, _: Any, wanted: Any) -> Outputs:
    return (
        winograd.input_gradient(grad, weight) if wanted[0] else grad.new_empty(0),
        winograd.weight_gradient(grad, input) if wanted[1] else grad.new_empty(0),
        grad.sum(dim=(0, 2, 3)) if wanted[2] else grad.new_empty(0),
    )


def _winograd_flops(output: Tensor, input: Tensor, weight: Tensor, _: Any) -> int:
    """A tile of 4x4 outputs takes 36 products. The plain count would give efficiencies above 1."""
    tiles = len(input) * math.prod(math.ceil(side / 4) for side in input.shape[2:])
    return 2 * 36 * tiles * weight.shape[:2].numel()


def sparse_backward(
    cells: Tensor, grad: Tensor, input: Tensor, weight: Tensor, _: Any, wanted: Any
) -> Outputs:
    """Give the wanted gradients from the cells that have one."""
    return only_wanted(sparse_grad.sparse_backward(cells, grad, input, weight), wanted, grad)


def _sparse_backward(grad: Tensor, *rest: Any) -> Outputs:
    return sparse_backward(grad.any(dim=1).nonzero(), grad, *rest)


def _sparse_flops(grad: Tensor, input: Tensor, weight: Tensor, _: Any) -> int:
    return 2 * int(grad.abs().sum(dim=1).count_nonzero()) * weight.numel()


WINOGRAD = forward_spec("winograd_conv2d", _winograd, _winograd_flops)
WINOGRAD_BACKWARD = backward_spec("winograd_conv2d", _winograd_backward, _winograd_flops)
SPARSE_BACKWARD = backward_spec("sparse_conv2d", _sparse_backward, _sparse_flops, ["matmul"])
register_internal(WINOGRAD, WINOGRAD_BACKWARD, SPARSE_BACKWARD)

"""The specs of the faster convolutions.

A forward call is a plain convolution's, and then ``(scale, residual, activation)``. The bias is
added after the scale. Backward calls are a plain convolution's.
"""

import copy
import dataclasses
import functools
import math
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mmext.ops.kernels import layers
from mmext.ops.spec import Args, Cost, OpSpec, Outputs, nbytes
from mmext.ops.specs import convolution as plain
from mmext.ops.specs.convolution import SAME_3X3, Geometry, Window
from mmext.ops.specs.rounding import against_terms, sizes_of_products, with_floats
from mmext.ops.specs.samples import Draw

from .. import sparse_grad
from ..gradients import gradients, scaled

ACTIVATE: dict[str, Any] = {"none": lambda x: x, "relu": F.relu, "silu": F.silu}


def _winograd_flops(output: Tensor, input: Tensor, weight: Tensor, _: Any) -> int:
    """A tile of 4x4 outputs takes 36 products. The plain count would give efficiencies above 1."""
    tiles = len(input) * math.prod(math.ceil(side / 4) for side in input.shape[2:])
    return 2 * 36 * tiles * weight.shape[:2].numel()


def _reference(*args: Any) -> Tensor:
    input, weight, bias, geometry, scale, residual, activation = with_floats(
        Tensor.double, args[:7]
    )
    result = plain.within(plain.convolve(input, scaled(weight, scale), bias, geometry), *args[7:])
    return ACTIVATE[activation](result if residual is None else result + residual)


def _kernel(
    method: str,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str = "none",
    window: Window = (),
) -> Tensor:
    if window and residual is not None:  # A cut call has only its window's residual.
        whole = residual.new_zeros(plain.output_shape(input, weight, geometry))
        plain.within(whole, window).copy_(residual)
        residual = whole
    form = method, geometry[0][0], geometry[1][0]
    output = layers.convolution(input, weight, *form, scale, bias, residual, activation)
    return plain.within(output, window) if window else output


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    if len(args) > 7:
        return args, outputs
    input, weight, _, geometry, scale, residual, activation = args
    # The same draws cut the scale as they cut the bias, and the residual as the result.
    like_result = outputs if residual is None else (residual,)
    of_scale, (part,) = plain.shrink_forward(
        (input, weight, scale, geometry), like_result, copy.copy(rng)
    )
    cut, outputs = plain.shrink_forward(args[:4], outputs, rng)
    return (
        *cut[:4],
        of_scale[2],
        None if residual is None else part,
        activation,
        *cut[4:],
    ), outputs


def _sample_weight(method: str, draw: Draw) -> tuple[Tensor, Geometry]:
    """For 5 channels in and out."""
    depthwise = method == "depthwise"
    return draw.normal(5, 1 if depthwise else 5, 3, 3), (*SAME_3X3[:5], 5 if depthwise else 1)


def _specs(method: str) -> tuple[OpSpec, OpSpec]:
    name = f"{method}_conv2d"
    flops = _winograd_flops if method == "winograd" else plain.plain_flops
    bare = plain.forward_spec(name, plain.convolve, flops)

    def cost(*args: Any) -> Cost:
        moved, products = bare.cost(*args[:4])
        return Cost(moved + nbytes(*args[4:6]), products)

    def samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
        draw = Draw(dtype, device)
        weight, geometry = _sample_weight(method, draw)
        input, residual = draw.normal(2, 5, 6, 7), draw.normal(2, 5, 6, 7)
        yield input, weight, None, geometry, None, None, "none"
        for activation in ("relu", "silu"):
            yield input, weight, draw.normal(5), geometry, draw.normal(5), residual, activation

    def backward_samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
        for input, weight, bias, geometry, *_ in samples(dtype, device):
            yield input.flip(0), input, weight, geometry, [bias is None, True, bias is None]

    sizes = sizes_of_products(lambda *args: _reference(*args[:6], "none", *args[7:]))
    kernel = functools.partial(_kernel, method)
    forward = OpSpec(name, kernel, _reference, cost, samples, against_terms(sizes), _shrink)
    backward = plain.backward_spec(name, functools.partial(gradients, method), flops, ["conv"])
    return forward, dataclasses.replace(backward, samples=backward_samples)


def sparse_backward(
    cells: Tensor, grad: Tensor, input: Tensor, weight: Tensor, _: Any, wanted: Any
) -> Outputs:
    """Give the wanted gradients from the cells that have one."""
    return plain.only_wanted(sparse_grad.sparse_backward(cells, grad, input, weight), wanted, grad)


def _sparse_backward(grad: Tensor, *rest: Any) -> Outputs:
    return sparse_backward(grad.any(dim=1).nonzero(), grad, *rest)


def _sparse_flops(grad: Tensor, input: Tensor, weight: Tensor, _: Any) -> int:
    return 2 * int(grad.abs().sum(dim=1).count_nonzero()) * weight.numel()


_BOTH = {method: _specs(method) for method in ("winograd", "direct", "depthwise")}
FORWARD = {method: both[0] for method, both in _BOTH.items()}
BACKWARD = {method: both[1] for method, both in _BOTH.items()}
SPARSE_BACKWARD = plain.backward_spec("sparse_conv2d", _sparse_backward, _sparse_flops, ["matmul"])

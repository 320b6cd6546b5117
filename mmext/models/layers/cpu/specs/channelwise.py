"""The specs of the kernels that treat each channel apart. Their calls are the kernels' own."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mmext.ops.kernels import layers
from mmext.ops.spec import Args, Cost, OpSpec, Outputs, by_rule, nbytes
from mmext.ops.specs.aten import norms
from mmext.ops.specs.aten.base import CUT_ELEMENTS
from mmext.ops.specs.rounding import against_terms, part, size_of_sum, with_floats
from mmext.ops.specs.samples import Draw

from .convolutions import ACTIVATE

_CELLS = (0, 2, 3)


def _few_channels(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    channels = args[0].size(1)
    few = part(channels, max(CUT_ELEMENTS * channels // args[0].numel(), 1), rng)

    def cut(tensor: Tensor) -> Tensor:
        return tensor[:, few] if tensor.dim() > 1 else tensor[few]

    return with_floats(cut, args), with_floats(cut, outputs)


def _spec(
    name: str,
    direction: Any,
    kernel: Any,
    reference: Callable[..., Any],
    compare: Any,
    samples: Callable[[Draw], Iterator[Args]],
    written: Callable[..., float] = lambda *_: 1,
) -> OpSpec:
    """``written`` gives the size of a call's results, in maps like its first argument."""

    def cost(*args: Any) -> Cost:
        read = nbytes(*(arg for arg in args if isinstance(arg, Tensor)))
        return Cost(read + int(written(*args) * nbytes(args[0])), args[0].numel())

    return OpSpec(
        name,
        kernel,
        lambda *args: reference(*with_floats(Tensor.double, args)),
        cost,
        lambda dtype, device: samples(Draw(dtype, device)),
        compare,
        _few_channels,
        direction,
    )


def _batch_norm(*args: Any, sizes: bool = False) -> Outputs:
    """The results, or with ``sizes`` the size of their terms."""
    input, weight, bias, residual, eps, activation = with_floats(Tensor.double, args)
    result, terms = norms.normalise(input, weight, bias, None, None, None, eps)
    residual = torch.zeros_like(input) if residual is None else residual
    mean, variance = input.mean(_CELLS), input.var(_CELLS, correction=0)
    if sizes:
        return terms + residual.abs(), torch.stack([input.abs().mean(_CELLS), variance])
    return ACTIVATE[activation](result + residual), torch.stack([mean, variance])


def _batch_norm_backward(*args: Any, sizes: bool = False) -> Outputs:
    grad, input, output, (mean, variance), weight, bias, eps, activation, with_residual = (
        with_floats(Tensor.double, args)
    )
    if activation == "relu":
        grad = grad.masked_fill(output <= 0, 0)
    before = grad
    if activation == "silu":
        normal = F.batch_norm(input, mean, variance, weight, bias, eps=eps)
        before = grad if sizes else torch.ops.aten.silu_backward(grad, normal)
    form = mean, (variance + eps).rsqrt(), None, False, [True] * 3
    of_input, of_weight, of_bias = norms.gradients(before, input, weight, *form, sizes=sizes)
    return of_input, grad if with_residual else grad.new_empty(0), torch.stack([of_bias, of_weight])


def _relu_backward(grad: Tensor, output: Tensor) -> Outputs:
    masked = grad.masked_fill(output <= 0, 0)
    return masked, masked.sum(_CELLS)


def _relu_sizes(grad: Tensor, output: Tensor) -> Outputs:
    masked = _relu_backward(grad.double(), output)[0].abs()
    return masked, size_of_sum(masked.square().sum(_CELLS), masked.sum(_CELLS))


def _map(draw: Draw) -> Tensor:
    return draw.normal(2, 19, 6, 7)


def _norm_samples(draw: Draw) -> Iterator[Args]:
    for residual, activation in ((_map(draw), "relu"), (None, "silu"), (None, "none")):
        yield _map(draw) + 3, draw.normal(19), draw.normal(19), residual, 1e-5, activation


def _norm_backward_samples(draw: Draw) -> Iterator[Args]:
    for args in _norm_samples(draw):
        input, weight, bias, residual, *options = args
        results = (result.to(input.dtype) for result in _batch_norm(*args))
        yield _map(draw), input, *results, weight, bias, *options, residual is not None


BATCH_NORM = _spec(
    "fused_batch_norm",
    "forward",
    layers.batch_norm,
    _batch_norm,
    against_terms(lambda *args: _batch_norm(*args, sizes=True)),
    _norm_samples,
)
BATCH_NORM_BACKWARD = _spec(
    "fused_batch_norm",
    "backward",
    layers.batch_norm_backward,
    _batch_norm_backward,
    against_terms(lambda *args: _batch_norm_backward(*args, sizes=True)),
    _norm_backward_samples,
    lambda *args: 1 + args[-1],
)
RELU_BACKWARD = _spec(
    "fused_relu",
    "backward",
    layers.relu_backward,
    _relu_backward,
    against_terms(_relu_sizes),
    lambda draw: iter([(_map(draw), _map(draw).relu())]),
)
MAX_POOL = _spec(
    "max_pool2d",
    "forward",
    layers.max_pool,
    F.max_pool2d,
    by_rule("exact"),
    lambda draw: ((_map(draw), *window) for window in ((3, 2, 1), (5, 1, 2), (2, 2, 0))),
    lambda input, side, stride, padding: stride**-2,
)

"""The specs of torch's softmax and its logarithm.

A forward call is ``(input, dim)``, and a backward call ``(grad, output, dim)``.
"""

import functools
import random
from typing import Any

import torch
from torch import Tensor

from ...spec import Args, OpSpec, Outputs
from ..rounding import against_terms, part
from .base import CUT_ELEMENTS, checked_spec


def _log_softmax(input: Tensor, dim: int) -> Tensor:
    shifted = input.double() - input.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _softmax(input: Tensor, dim: int) -> Tensor:
    return _log_softmax(input, dim).exp()


def _softmax_gradient(grad: Tensor, output: Tensor, dim: int, sign: int = -1) -> Tensor:
    weighted = grad.double() * output
    return weighted + sign * output * weighted.sum(dim, keepdim=True)


def _log_softmax_gradient(grad: Tensor, output: Tensor, dim: int, sign: int = -1) -> Tensor:
    return grad + sign * output.double().exp() * grad.double().sum(dim, keepdim=True)


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    *tensors, dim = args
    shape = outputs[0].shape
    if outputs[0].numel() <= CUT_ELEMENTS:
        return args, outputs
    index, room = [slice(None)] * len(shape), CUT_ELEMENTS // shape[dim]
    for axis in reversed(range(len(shape))):
        if axis != dim % len(shape):
            index[axis] = part(shape[axis], max(room, 1), rng)
            room //= shape[axis]
    return (*(tensor[tuple(index)] for tensor in tensors), dim), (outputs[0][tuple(index)],)


def _specs(name: str, reference: Any, sizes: Any, gradient: Any) -> list[OpSpec]:
    def backward(grad: Tensor, output: Tensor, dim: int) -> Tensor:
        return getattr(torch.ops.aten, f"_{name}_backward_data")(grad, output, dim, grad.dtype)

    terms = functools.partial(gradient, sign=1)
    compare = against_terms(lambda grad, *rest: terms(grad.abs(), *rest))
    return [
        checked_spec(
            name, "forward", getattr(torch, name), reference, against_terms(sizes), _shrink
        ),
        checked_spec(name, "backward", backward, gradient, compare, _shrink),
    ]


SPECS = [
    *_specs("softmax", _softmax, _softmax, _softmax_gradient),
    # The logarithm of a sum near 1 is rounded as that sum is.
    *_specs("log_softmax", _log_softmax, lambda *a: 1 - _log_softmax(*a), _log_softmax_gradient),
]

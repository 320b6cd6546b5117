"""The specs of torch's matrix products. A call is ``(left, right, added, beta, alpha)``."""

import random

import torch
from torch import Tensor

from ...spec import Args, Outputs
from ..rounding import against_terms, part, sizes_of_products
from .base import checked_spec

_SIDE = 16


def _kernel(left: Tensor, right: Tensor, added: Tensor | None, beta: float, alpha: float) -> Tensor:
    if added is None:
        return left @ right
    product = torch.addmm if left.dim() == 2 else torch.baddbmm
    return product(added, left, right, beta=beta, alpha=alpha)


def _reference(
    left: Tensor, right: Tensor, added: Tensor | None, beta: float, alpha: float
) -> Tensor:
    product = alpha * (left.double() @ right.double())
    return product + beta * added.double() if beta and added is not None else product


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    (left, right, added, *factors), (output,) = args, outputs
    batch = [part(count, 1, rng) for count in output.shape[:-2]]
    rows, columns = (part(count, _SIDE, rng) for count in output.shape[-2:])
    block = *batch, rows, columns
    added = None if added is None else added.expand_as(output)[block]
    cut = left[(*batch, rows)], right[(*batch, slice(None), columns)], added, *factors
    return cut, (output[block],)


_COMPARE = against_terms(sizes_of_products(_reference), ["matmul"], lambda left, *_: left.size(-1))
SPECS = [
    checked_spec(name, direction, _kernel, _reference, _COMPARE, _shrink)
    for name in ("mm", "addmm", "bmm", "baddbmm")
    for direction in ("forward", "backward")
]

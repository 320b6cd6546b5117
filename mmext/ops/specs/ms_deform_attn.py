"""The references and specs of multi-scale deformable attention."""

import itertools
import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..runtime.dispatch import operator
from ..runtime.gradients import gradients_by_autograd
from ..runtime.registry import register_spec
from ..spec import Args, Cost, Outputs, Pair, nbytes, pick
from .samples import Draw

FORWARD = operator("ms_deform_attn")
BACKWARD = operator("ms_deform_attn_backward")

_CHECKED_PRODUCTS = 1 << 19


def level_tables(sizes: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ``spatial_shapes`` and ``level_start_index`` of levels that follow one another."""
    shapes = torch.tensor(sizes, dtype=torch.int64, device=device).view(-1, 2)
    return shapes, shapes.prod(1).cumsum(0) - shapes.prod(1)


def _reference(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    value, locations, weights = value.double(), locations.double(), weights.double()
    images, _, heads, channels = value.shape
    image = torch.arange(images, device=value.device).view(-1, 1, 1, 1)
    head = torch.arange(heads, device=value.device).view(-1, 1)
    output = value.new_zeros(*locations.shape[:3], channels)
    # These empty sums give each input a gradient even if there is no level.
    output = output + sum(tensor[:0].sum() for tensor in (value, locations, weights))
    levels = list(zip(shapes.tolist(), starts.tolist(), strict=True))
    edges = [
        0,
        *(key for (h, w), start in levels for key in (start, start + h * w)),
        value.shape[1],
    ]
    if (
        edges != sorted(edges) or (shapes < 0).any()
    ):  # Only a GPU's kernel returns from such a call.
        return output.flatten(2) + torch.nan * (locations.sum() + weights.sum())
    for level, ((height, width), start) in enumerate(levels):
        cells = height * width
        then_zeros = torch.nn.functional.pad(value[:, start : start + cells], (0, 0, 0, 0, 0, 1))
        x, y = locations[:, :, :, level].clamp(-1, 2).unbind(-1)
        x, y = x * width - 0.5, y * height - 0.5
        left, top = x.detach().floor(), y.detach().floor()
        columns = (left, 1 - (x - left)), (left + 1, x - left)
        rows = (top, 1 - (y - top)), (top + 1, y - top)
        for (column, across), (row, down) in itertools.product(columns, rows):
            on_map = (column >= 0) & (column < width) & (row >= 0) & (row < height)
            corners = then_zeros[image, (row * width + column).where(on_map, cells).long(), head]
            shares = weights[:, :, :, level] * across * down
            output = output + (shares[..., None] * corners).sum(3)
    return output.flatten(2)


def _reference_backward(
    grad: Tensor, value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Outputs:
    def forward(value: Tensor, *rest: Tensor) -> Tensor:
        return _reference(value, shapes, starts, *rest)

    return gradients_by_autograd(forward, [value, locations, weights], grad, [True] * 3)


def _compare_backward(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
    """The order of the arithmetic decides whether an overflow goes on as infinity or as NaN."""
    return [
        Pair(a, b.where(a.isfinite() | b.isfinite(), a) if a.shape == b.shape else b)
        for a, b in zip(actual, expected, strict=True)
    ]


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device)
    for images, queries, heads, channels, points, sizes in (
        (2, 2, 2, 3, 2, [(3, 4), (2, 1)]),
        (1, 12, 2, 56, 3, [(4, 5), (0, 3), (2, 3)]),
        (1, 2, 1, 32, 1, [(1, 1)]),
        (2, 0, 2, 4, 2, [(2, 2)]),
        (0, 3, 2, 4, 2, [(2, 2)]),
    ):
        keys = sum(height * width for height, width in sizes)
        shape = (images, queries, heads, len(sizes), points)
        value, locations = (
            draw.normal(images, keys, heads, channels),
            draw.uniform(-0.2, 1.2, *shape, 2),
        )
        yield value, *level_tables(sizes, device), locations, draw.uniform(0, 1, *shape)


def _samples_backward(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device, seed=1)
    for args in _samples(dtype, device):
        yield draw.normal(*args[3].shape[:2], args[0].shape[2:].numel()), *args


def _products(value: Tensor, weights: Tensor) -> int:
    return weights.numel() * value.shape[3]


def _one_of(count: int, rng: random.Random) -> slice:
    index = rng.randrange(count)
    return slice(index, index + 1)


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """Some queries of one head of one image."""
    value, shapes, starts, locations, weights = args
    if _products(value, weights) <= _CHECKED_PRODUCTS:
        return args, outputs
    image, head = _one_of(len(value), rng), _one_of(value.shape[2], rng)
    most = _CHECKED_PRODUCTS // _products(value, weights[0, 0, 0]) + 1
    chosen = (image, pick(weights.shape[1], most, rng), head)
    output = outputs[0].unflatten(2, value.shape[2:])[chosen].flatten(2)
    return (value[image, :, head], shapes, starts, locations[chosen], weights[chosen]), (output,)


def _shrink_backward(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """One level of one head of one image. A key's gradient needs all of the queries."""
    grad, value, shapes, starts, locations, weights = args
    if _products(value, weights) <= _CHECKED_PRODUCTS:
        return args, outputs
    image, head, level = (_one_of(weights.shape[dim], rng) for dim in (0, 2, 3))
    start = int(starts[level])
    keys = (image, slice(start, start + int(shapes[level].prod())), head)
    samples = (image, slice(None), head, level)
    grad = grad.unflatten(2, value.shape[2:])[image, :, head].flatten(2)
    tables = shapes[level], starts[level] - start
    few = (grad, value[keys], *tables, locations[samples], weights[samples])
    return few, (outputs[0][keys], outputs[1][samples], outputs[2][samples])


def _cost(value: Tensor, _: Tensor, __: Tensor, locations: Tensor, weights: Tensor) -> Cost:
    """A few queries read only some of the keys."""
    products, rows = _products(value, weights), weights.shape[:3].numel()
    moved = min(value.numel(), 4 * products) + rows * value.shape[3]
    return Cost(moved * value.element_size() + nbytes(locations, weights), 8 * products)


def _cost_backward(_: Tensor, *args: Tensor) -> Cost:
    forward = _cost(*args)
    return Cost(forward.bytes + nbytes(args[0], *args[3:5]), 2 * forward.flops)


register_spec(FORWARD, _reference, _cost, _samples, shrink=_shrink)
register_spec(
    BACKWARD,
    _reference_backward,
    _cost_backward,
    _samples_backward,
    compare=_compare_backward,
    shrink=_shrink_backward,
)

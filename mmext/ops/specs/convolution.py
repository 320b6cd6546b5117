"""The specs of any plain convolution: torch's, or one of mmext's faster ways to the same result.

A forward call is ``(input, weight, bias, geometry)``, and a backward call ``(grad, input, weight,
geometry, wanted)``. A gradient that is not wanted is empty. A call that was cut to a patch of its
map has one more argument: the window of its first result that the cut has left unchanged.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..spec import Args, Cost, OpSpec, Outputs, nbytes
from .rounding import against_terms, part, sizes_of_products, with_floats
from .samples import Draw

# Stride, padding, dilation, transposed, output padding and groups, as aten.convolution takes them.
Geometry = tuple[Any, ...]
Window = Sequence[Sequence[int]]
SAME_3X3: Geometry = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)

_WHOLE_UP_TO = 2**18  # Products.
_CHANNELS = 8
_CELLS = 8  # Along each side of a patch's result.
_UNFOLDED_ELEMENTS = 2**20


def convolve(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return torch.ops.aten.convolution(input, weight, bias, *geometry)


def gradients(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, wanted: Sequence[bool]
) -> Outputs:
    grads = torch.ops.aten.convolution_backward(
        grad, input, weight, [grad.size(1)], *geometry, wanted
    )
    return only_wanted(grads, wanted, grad)


def only_wanted(grads: Sequence[Any], wanted: Sequence[bool], like: Tensor) -> Outputs:
    return tuple(g if want else like.new_empty(0) for g, want in zip(grads, wanted, strict=True))


def plain_flops(output: Tensor, input: Tensor, weight: Tensor, geometry: Geometry) -> int:
    """The arithmetic of the forward pass, which is also that of either large gradient."""
    return 2 * (input if geometry[3] else output).numel() * weight.shape[1:].numel()


def forward_spec(
    name: str,
    kernel: Callable[..., Tensor],
    flops: Callable[..., int] = plain_flops,
    settings: Sequence[str] = (),
) -> OpSpec:
    """``kernel`` is as :func:`convolve`, and ``flops`` as :func:`plain_flops`."""

    def cost(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Cost:
        output = input.new_empty(output_shape(input, weight, geometry), device="meta")
        return Cost(nbytes(input, weight, bias, output), flops(output, input, weight, geometry))

    def samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
        draw = Draw(dtype, device)
        for bias in (draw.normal(5), None):
            yield draw.normal(2, 3, 6, 7), draw.normal(5, 3, 3, 3), bias, SAME_3X3

    def windowed(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *args: within(function(*args[:4]), *args[4:])

    reference = windowed(lambda *args: convolve(*with_floats(Tensor.double, args)))
    compare = against_terms(sizes_of_products(reference), settings)
    return OpSpec(name, windowed(kernel), reference, cost, samples, compare, shrink_forward)


def backward_spec(
    name: str,
    kernel: Callable[..., Outputs],
    flops: Callable[..., int] = plain_flops,
    settings: Sequence[str] = (),
) -> OpSpec:
    """``kernel`` is as :func:`gradients`, and ``flops`` as :func:`plain_flops`."""

    def cost(grad: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, wanted: Any) -> Cost:
        written = nbytes(input) * wanted[0] + nbytes(weight) * wanted[1]
        each = flops(grad, input, weight, geometry)
        return Cost(nbytes(grad, input, weight) + written, each * sum(wanted[:2]))

    def samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
        draw = Draw(dtype, device)
        for wanted in ([True, True, True], [False, True, False]):
            maps = draw.normal(2, 5, 6, 7), draw.normal(2, 3, 6, 7)
            yield *maps, draw.normal(5, 3, 3, 3), SAME_3X3, wanted

    def windowed(function: Callable[..., Outputs]) -> Callable[..., Outputs]:
        def run(*args: Any) -> Outputs:
            first, *rest = function(*args[:5])
            return within(first, *args[5:]), *rest

        return run

    reference = windowed(lambda *args: gradients(*with_floats(Tensor.double, args)))
    compare = against_terms(sizes_of_products(reference), settings, _summed_cells)
    return OpSpec(
        name, windowed(kernel), reference, cost, samples, compare, _shrink_backward, "backward"
    )


def _summed_cells(grad: Tensor, *args: Any) -> int:
    return grad[:, 0].numel() * any(args[3][1:])


def output_shape(input: Tensor, weight: Tensor, geometry: Geometry) -> list[int]:
    sides = zip(input.shape[2:], _axes(weight, geometry), strict=True)
    if not geometry[3]:
        return [len(input), len(weight), *((n + 2 * p - r) // s + 1 for n, (s, p, r) in sides)]
    meta = with_floats(lambda tensor: tensor.to("meta"), (input, weight))
    return list(convolve(meta[0], meta[1], None, geometry).shape)


def _axes(weight: Tensor, geometry: Geometry) -> list[tuple[int, int, int]]:
    """The stride, the padding and the reach of a filter along each side of the map."""
    taps = weight.shape[2:]
    each = ([*values] * (len(taps) // len(values)) for values in geometry[:3])
    return [(s, p, d * (k - 1) + 1) for s, p, d, k in zip(*each, taps, strict=True)]


def within(result: Tensor, window: Window = ()) -> Tensor:
    index: Any = (..., *(slice(*ends) for ends in window))
    return result[index] if window else result


def _one_group(weight: Tensor, geometry: Geometry, rng: random.Random) -> tuple[slice, slice, Any]:
    """The channels and the filters of one group, and its geometry. The first are a weight's second
    dimension, so a transposed convolution has them in its output."""
    group, channels, filters = (
        rng.randrange(geometry[5]),
        weight.size(1),
        len(weight) // geometry[5],
    )
    of_group = (slice(group * count, (group + 1) * count) for count in (channels, filters))
    return next(of_group), next(of_group), (*geometry[:5], 1)


def _strong_cell(image: Tensor, rng: random.Random) -> list[int]:
    """A cell with at least half of the largest magnitude.

    Elsewhere a gradient may be all zero, or no more than the rounding that Winograd's method
    spreads from a neighbour.
    """
    strength = image.abs().amax(dim=(0, 1)).float().nan_to_num(torch.inf, torch.inf)
    cells = (strength >= strength.max() / 2).nonzero()
    return cells[rng.randrange(len(cells))].tolist()


def _patch(
    input: Tensor, axes: list[tuple[int, int, int]], centre: list[int]
) -> tuple[Window, Window, Window, Window]:
    """A patch of the input, its outputs, and within each of those what the cut does not change."""
    sides = []
    for size, (stride, padding, reach), at in zip(input.shape[2:], axes, centre, strict=True):
        span = 2 * reach + _CELLS * stride
        first = max(min(at, size) - span // 2, 0) // stride if size > span else 0
        start, stop = first * stride, min(first * stride + span, size)
        length, cut_before, cut_after = stop - start, start > 0, stop < size
        outputs = (length + 2 * padding - reach) // stride + 1
        whole = (length + padding - reach) // stride + 1 if cut_after else outputs
        kept_inputs = [reach * cut_before, length - reach * cut_after]
        kept_outputs = [-(-padding // stride) * cut_before, whole]
        sides.append(([start, stop], [first, first + outputs], kept_inputs, kept_outputs))
    inputs, results, same_inputs, same_results = map(list, zip(*sides, strict=True))
    return inputs, results, same_inputs, same_results


def shrink_forward(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    (input, weight, bias, geometry), (output,) = args[:4], outputs
    if len(args) > 4 or plain_flops(output, input, weight, geometry) <= 2 * _WHOLE_UP_TO:
        return args, outputs
    image = part(len(input), 1, rng)
    channels, filters, geometry = _one_group(weight, geometry, rng)
    if geometry[3]:
        few = part(weight.size(1), 2, rng)
        bias = None if bias is None else bias[channels][few]
        cut = input[image, filters], weight[filters, few], bias, geometry
        return cut, (output[image, channels][:, few],)
    few = part(filters.stop - filters.start, _CHANNELS, rng)
    input, output = input[image, channels], output[image, filters][:, few]
    inputs, results, _, window = _patch(input, _axes(weight, geometry), _strong_cell(input, rng))
    bias = None if bias is None else bias[filters][few]
    cut_args = within(input, inputs), weight[filters][few], bias, geometry, window
    return cut_args, (within(within(output, results), window),)


def _shrink_backward(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """The input's gradient needs all filters, and the weight's all cells, so one is chosen."""
    grad, input, weight, geometry, wanted = args[:5]
    if len(args) > 5 or plain_flops(grad, input, weight, geometry) <= 2 * _WHOLE_UP_TO:
        return args, outputs
    channels, filters, geometry = _one_group(weight, geometry, rng)
    transposed, nothing = geometry[3], grad.new_empty(0)
    ins, outs = (filters, channels) if transposed else (channels, filters)
    grad, input, weight = grad[:, outs], input[:, ins], weight[filters]

    def of_weight(tensor: Tensor, few_ins: slice, few_outs: slice) -> Tensor:
        return tensor[(few_ins, few_outs) if transposed else (few_outs, few_ins)]

    if wanted[0] and not (any(wanted[1:]) and rng.random() < 0.5):
        image, few = part(len(input), 1, rng), part(input.size(1), _CHANNELS, rng)
        grad, input, result = grad[image], input[image, few], outputs[0][image, ins][:, few]
        rest = of_weight(weight, few, slice(None)), geometry, [True, False, False]
        if transposed:
            return (grad, input, *rest), (result, nothing, nothing)
        axes = _axes(weight, geometry)
        cell = zip(_strong_cell(grad, rng), axes, strict=True)
        inputs, results, window, _ = _patch(input, axes, [at * axis[0] for at, axis in cell])
        cut = within(grad, results), within(input, inputs), *rest, window
        return cut, (within(within(result, inputs), window), nothing, nothing)

    unfolded = grad[:, 0].numel() * weight.shape[2:].numel()
    few_ins = part(input.size(1), min(max(_UNFOLDED_ELEMENTS // unfolded, 1), _CHANNELS), rng)
    few_outs = part(grad.size(1), _CHANNELS, rng)
    maps = grad[:, few_outs], input[:, few_ins]
    return (*maps, of_weight(weight, few_ins, few_outs), geometry, [False, *wanted[1:]]), (
        nothing,
        of_weight(outputs[1][filters], few_ins, few_outs) if wanted[1] else nothing,
        outputs[2][outs][few_outs] if wanted[2] else nothing,
    )

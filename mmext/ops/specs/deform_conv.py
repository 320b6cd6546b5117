"""The shapes, references and specs of the deformable convolutions.

Each function here takes the modulated form's arguments. The plain form is that with no mask and
no bias.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.accuracy import can_underflow
from ..runtime.dispatch import operator, register_fake
from ..runtime.gradients import gradients_by_autograd
from ..runtime.layouts import empty_map, is_channels_last
from ..runtime.registry import register_op
from ..spec import Args, Cost, OpSpec, Outputs, Pair, nbytes
from . import deform_conv_underflow as underflow
from .samples import Draw

PLAIN = operator("deform_conv2d")
PLAIN_BACKWARD = operator("deform_conv2d_backward")
MODULATED = operator("modulated_deform_conv2d")
MODULATED_BACKWARD = operator("modulated_deform_conv2d_backward")

_CHECKED_SAMPLES = 100_000
_CHECKED_CHANNELS = 4
_FLOPS_PER_SAMPLE = 8


def _map_like(input: Tensor, shape: Sequence[int]) -> Tensor:
    return empty_map(input, shape, is_channels_last(input))


def _output_shape(offset: Tensor, weight: Tensor) -> tuple[int, ...]:
    return (offset.shape[0], weight.shape[0], *offset.shape[2:])


def _fake(input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, *_: Any) -> Tensor:
    return _map_like(input, _output_shape(offset, weight))


def _fake_backward(
    grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, *rest: Any
) -> Outputs:
    grads = (
        _map_like(input, input.shape),
        offset.new_empty(offset.shape),
        input.new_empty(0) if mask is None else mask.new_empty(mask.shape),
        weight.new_empty(weight.shape),
        weight.new_empty(weight.shape[:1]),
    )
    return tuple(g if want else input.new_empty(0) for g, want in zip(grads, rest[-1], strict=True))


def _reference(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    deform_groups: int,
) -> Tensor:
    batch, channels, height, width = input.shape
    filters, _, *kernel = weight.shape
    out = offset.shape[2:]
    grid = (batch, deform_groups, *kernel, *out)
    shifts = offset.double().reshape(*grid[:4], 2, *out).unbind(4)
    broken = shifts[0].isnan() | shifts[1].isnan()

    # For y, then x: the cell before each sample, the share of the way to the next, and whether
    # the sample is on the map.
    cells, shares, on_map = [], [], ~broken
    for axis, (shift, size) in enumerate(zip(shifts, (height, width), strict=True)):
        taps = torch.arange(kernel[axis], device=input.device) * dilation[axis] - padding[axis]
        steps = torch.arange(out[axis], device=input.device) * stride[axis]
        own = taps.view(-1, *[1] * (3 - axis)) + steps.view(-1, *[1] * (1 - axis))
        on_map = on_map & (shift > -1 - own) & (shift < size - own)
        whole = shift.detach().floor()
        cells.append(own + whole)
        shares.append(shift - whole)
    poison = torch.where(broken, torch.nan, 0.0)
    shares = [share.where(on_map | broken, 0) + poison for share in shares]

    planes = input.double().reshape(batch, deform_groups, channels // deform_groups, height * width)
    columns = planes.new_zeros(())
    for y, weight_y in ((cells[0], 1 - shares[0]), (cells[0] + 1, shares[0])):
        for x, weight_x in ((cells[1], 1 - shares[1]), (cells[1] + 1, shares[1])):
            real = on_map & (y >= 0) & (y < height) & (x >= 0) & (x < width)
            index = (y * width + x).where(real, 0).long().flatten(2)[:, :, None]
            values = planes.gather(3, index.expand(-1, -1, planes.shape[2], -1))
            values = values.where(real.flatten(2)[:, :, None], 0)
            columns = columns + values * (weight_y * weight_x).flatten(2)[:, :, None]
    if mask is not None:
        columns = columns * mask.double().reshape(grid).flatten(2)[:, :, None]

    matrices = weight.double().reshape(groups, filters // groups, -1)
    result = matrices @ columns.reshape(batch, groups, matrices.shape[2], out.numel())
    result = result.reshape(batch, filters, *out)
    return result if bias is None else result + bias.double()[:, None, None]


def _reference_backward(
    grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, *rest: Any
) -> Outputs:
    *settings, wanted = rest
    mask = torch.ones_like(offset[:, ::2]) if mask is None else mask
    tensors = (input, offset, mask, weight, weight.new_zeros(len(weight)))
    return gradients_by_autograd(lambda *x: _reference(*x, *settings), tensors, grad, wanted)


def _compare(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
    bound = underflow.output_bound(args[3]) if can_underflow(args) else 0.0
    return [Pair(actual[0], expected[0], underflow=bound)]


def _compare_backward(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
    pairs = [Pair(*both) for both in zip(actual, expected, strict=True)]
    if not can_underflow(args):
        return pairs
    bounds = underflow.gradient_bounds(_reference_backward, *args)
    return [pair._replace(underflow=bound) for pair, bound in zip(pairs, bounds, strict=True)]


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device)
    for shape, filters, kernel, stride, padding, dilation, groups, deform_groups in (
        ((2, 8, 5, 4), 4, (3, 3), [1, 1], [1, 1], [1, 1], 1, 1),
        ((3, 6, 7, 6), 6, (2, 3), [2, 1], [0, 2], [1, 2], 2, 3),
        ((1, 37, 3, 5), 35, (1, 1), [1, 1], [0, 0], [1, 1], 1, 1),
        ((0, 2, 4, 4), 2, (3, 3), [1, 1], [0, 0], [1, 1], 2, 1),
    ):
        sizes = zip(shape[2:], kernel, stride, padding, dilation, strict=True)
        out = [(n + 2 * p - (k - 1) * d - 1) // s + 1 for n, k, s, p, d in sizes]
        points = deform_groups * math.prod(kernel)
        input, bias = draw.normal(*shape), None
        if groups == 1:
            input = input.contiguous(memory_format=torch.channels_last)
            bias = draw.normal(filters)
        offset = draw.uniform(-2, 2, shape[0], 2 * points, *out)
        mask = draw.uniform(0, 1, shape[0], points, *out)
        weight = draw.normal(filters, shape[1] // groups, *kernel)
        yield input, offset, mask, weight, bias, stride, padding, dilation, groups, deform_groups


def _samples_backward(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device, seed=1)
    # In this order the first two reach the kernels for 16 bytes and for single channels.
    for wanted in ([True] * 5, [True, False, False, True, False], [False, True] + [False] * 3):
        for input, offset, mask, weight, _, *settings in _samples(dtype, device):
            grad = draw.normal(*_output_shape(offset, weight))
            yield grad, input, offset, mask, weight, *settings, wanted


def _is_small(input: Tensor, offset: Tensor, weight: Tensor) -> bool:
    return _work(input, offset, weight)[1] <= _FLOPS_PER_SAMPLE * _CHECKED_SAMPLES


def _some_pixels(
    input: Tensor, offset: Tensor, weight: Tensor, rng: random.Random
) -> tuple[slice, ...]:
    """One image and every n-th output pixel of it: the same convolution with n times the stride."""
    per_image = input.shape[1] * weight.shape[2:].numel() * offset.shape[2:].numel()
    image, step = rng.randrange(len(input)), math.ceil(math.sqrt(per_image / _CHECKED_SAMPLES))
    return slice(image, image + 1), slice(None), slice(None, None, step), slice(None, None, step)


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    input, offset, mask, weight, bias, stride, *settings = args
    if _is_small(input, offset, weight):
        return args, outputs
    some = _some_pixels(input, offset, weight, rng)
    tensors = (input[some[0]], offset[some], None if mask is None else mask[some], weight, bias)
    return (*tensors, [s * some[2].step for s in stride], *settings), (outputs[0][some],)


def _shrink_backward(args: Args, grads: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """The offsets' and mask's gradients sum over channels, and the others over pixels. So a check
    takes either some pixels or some channels, and the gradients that those decide in full."""
    grad, input, offset, mask, weight, stride, padding, dilation, groups, deform_groups, wanted = (
        args
    )
    if _is_small(input, offset, weight) or not any(wanted):
        return args, grads
    parts: dict[int, Any]
    if rng.choice([i for i, want in enumerate(wanted) if want]) in (1, 2):
        some = _some_pixels(input, offset, weight, rng)
        tensors = (
            grad[some],
            input[some[0]],
            offset[some],
            None if mask is None else mask[some],
            weight,
        )
        settings = ([s * some[2].step for s in stride], padding, dilation, groups, deform_groups)
        parts = {1: some, 2: some}
    else:
        per_group, per_deform_group = weight.shape[1], input.shape[1] // deform_groups
        count = math.gcd(per_group, per_deform_group, _CHECKED_CHANNELS)
        first = rng.randrange(0, input.shape[1], count)

        def block(index: int, size: int) -> slice:
            return slice(index * size, (index + 1) * size)

        taps, deform_group = weight.shape[2:].numel(), first // per_deform_group
        filters = block(first // per_group, len(weight) // groups)
        parts = {
            0: (slice(None), slice(first, first + count)),
            3: (filters, block(first % per_group // count, count)),
            4: filters,
        }
        tensors = (
            grad[:, filters],
            input[parts[0]],
            offset[:, block(deform_group, 2 * taps)],
            None if mask is None else mask[:, block(deform_group, taps)],
            weight[parts[3]],
        )
        settings = (stride, padding, dilation, 1, 1)
    checked = [want and i in parts for i, want in enumerate(wanted)]
    real = tuple(g[parts[i]] if checked[i] else g.new_empty(0) for i, g in enumerate(grads))
    return (*tensors, *settings, checked), real


def _work(input: Tensor, offset: Tensor, weight: Tensor) -> tuple[int, int]:
    """The arithmetic of one matrix product, and of one bilinear pass over the samples."""
    pixels = offset.shape[0] * offset.shape[2:].numel()
    samples = pixels * input.shape[1] * weight.shape[2:].numel()
    return 2 * pixels * weight.numel(), _FLOPS_PER_SAMPLE * samples


def _cost(input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, *rest: Any) -> Cost:
    written = math.prod(_output_shape(offset, weight)) * input.element_size()
    read = nbytes(input, offset, mask, weight, rest[0])
    return Cost(read + written, sum(_work(input, offset, weight)))


def _cost_backward(
    grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, *rest: Any
) -> Cost:
    tensors, wanted = (input, offset, mask, weight), rest[-1][:4]
    written = nbytes(*(tensor for tensor, want in zip(tensors, wanted, strict=True) if want))
    product, sampling = _work(input, offset, weight)
    flops = product * (any(wanted[:3]) + wanted[3]) + sampling * (sum(wanted) + wanted[1])
    return Cost(nbytes(grad, *tensors) + written, flops)


def _without_mask(spec: OpSpec, kernel: Any) -> OpSpec:
    """The plain convolution's spec, from the modulated one's for the same direction."""
    backward = spec.direction == "backward"

    def widen(args: Args) -> Args:
        if not backward:
            return (*args[:2], None, args[2], None, *args[3:])
        input, offset, weight = args[-1]
        return (*args[:3], None, *args[3:-1], [input, offset, False, weight, False])

    def narrow(args: Args) -> Args:
        if not backward:
            return (*args[:2], args[3], *args[5:])
        return (*args[:3], *args[4:-1], list(plain_part(args[-1])))

    def plain_part(grads: Any) -> Any:
        return (grads[0], grads[1], grads[3]) if backward else grads

    def adapt(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: plain_part(function(*widen(args)))

    def all_parts(grads: Outputs) -> Outputs:
        nothing = grads[0].new_empty(0)
        return (*grads[:2], nothing, grads[2], nothing) if backward else grads

    def compare(args: Args, actual: Outputs, expected: Outputs) -> Sequence[Pair]:
        return plain_part(spec.compare(widen(args), all_parts(actual), all_parts(expected)))

    def shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
        cut, parts = (_shrink_backward if backward else _shrink)(
            widen(args), all_parts(outputs), rng
        )
        return narrow(cut), plain_part(parts)

    register_fake(kernel, adapt(_fake_backward if backward else _fake))
    return OpSpec(
        "deform_conv2d",
        direction=spec.direction,
        kernel=kernel,
        reference=adapt(spec.reference),
        cost=lambda *args: spec.cost(*widen(args)),
        samples=lambda dtype, device: map(narrow, spec.samples(dtype, device)),
        compare=compare,
        shrink=shrink,
        follows_tf32=True,
    )


register_fake(MODULATED, _fake)
register_fake(MODULATED_BACKWARD, _fake_backward)
_FORWARD_SPEC = OpSpec(
    "modulated_deform_conv2d",
    kernel=MODULATED,
    reference=_reference,
    cost=_cost,
    samples=_samples,
    compare=_compare,
    shrink=_shrink,
    follows_tf32=True,
)
_BACKWARD_SPEC = OpSpec(
    "modulated_deform_conv2d",
    direction="backward",
    kernel=MODULATED_BACKWARD,
    reference=_reference_backward,
    cost=_cost_backward,
    samples=_samples_backward,
    compare=_compare_backward,
    shrink=_shrink_backward,
    follows_tf32=True,
)
register_op(_without_mask(_FORWARD_SPEC, PLAIN))
register_op(_without_mask(_BACKWARD_SPEC, PLAIN_BACKWARD))
register_op(_FORWARD_SPEC)
register_op(_BACKWARD_SPEC)

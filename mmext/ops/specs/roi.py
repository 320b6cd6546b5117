"""What the RoI operators share: result shapes, gradients, samples, costs and shrinking a call.

Every forward operator takes ``(input, rois, output_size, ...)``, and every backward one
``(grad_output, rois, ...)`` with the input's size as its first list.
"""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.dispatch import register_fake, register_gradient
from ..runtime.layouts import empty_map, is_channels_last
from ..spec import Args, Cost, Outputs, nbytes, pick
from .samples import Draw

# A position this near to a discontinuity counts as on it, as in the kernels.
SLACK = 1e-9
CHECKED_ROIS = 12
_CHECKED_CHANNELS = 4


def fake_pooled(input: Tensor, rois: Tensor, size: Sequence[int], copies: int = 1) -> Tensor:
    """With ``copies`` times the input's channels."""
    shape = (rois.shape[0], copies * input.shape[1], *size)
    return empty_map(input, shape, is_channels_last(input))


def _size_place(args: Args) -> int:
    return next(place for place, arg in enumerate(args) if isinstance(arg, Sequence))


def register_backward(
    forward: Any, backward: Any, arguments: Callable[..., tuple[Args, Args]]
) -> None:
    """Give ``forward`` its gradient, and ``backward`` its shape.

    From the forward call's second output (or None) and its settings after ``output_size``,
    ``arguments`` gives what ``backward`` takes before the input's size and after its layout.
    """

    def save(ctx: Any, inputs: Args, output: Any) -> None:
        input, rois, _, *settings = inputs
        record = output[1] if isinstance(output, tuple) else None
        if record is not None:
            ctx.mark_non_differentiable(record)
        ctx.set_materialize_grads(False)
        before, after = arguments(record, *settings)
        ctx.save_for_backward(rois, *before)
        ctx.rest, ctx.count = (input.shape, is_channels_last(input), *after), len(inputs)

    def gradient(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        wanted = grad is not None and ctx.needs_input_grad[0]
        result = backward(grad, *ctx.saved_tensors, *ctx.rest) if wanted else None
        return (result, *[None] * (ctx.count - 1))

    def fake(*args: Any) -> Tensor:
        return empty_map(args[0], *args[_size_place(args) :][:2])

    register_gradient(forward, gradient, save)
    register_fake(backward, fake)


def image_of(roi: Sequence[float], images: int) -> int | None:
    """The image that a RoI reads, or None if it gives zeros."""
    return int(roi[0]) if all(map(math.isfinite, roi)) and 0 <= roi[0] < images else None


def with_settings(calls: Iterable[Args], *settings: Args) -> Iterator[Args]:
    """Each call with each of the settings. The first two differ in both, so that the check at first
    use reaches both layouts and both of the first two settings."""
    calls = list(calls)
    for turn in range(len(settings)):
        for number, args in enumerate(calls):
            yield *args, *settings[(number + turn) % len(settings)]


def sample_calls(dtype: torch.dtype, device: torch.device, rotated: bool) -> Iterator[Args]:
    """``(input, rois, output_size, spatial_scale)``, with RoIs on, across and off the map."""
    draw, boxes = Draw(dtype, device), Draw(torch.float32, device, seed=1)
    for shape, count, size, scale in (
        ((2, 3, 6, 7), 5, [2, 3], 0.08),
        ((2, 19, 9, 8), 9, [3, 3], 0.125),
        ((1, 2, 3, 3), 0, [2, 2], 1.0),
    ):
        fields = boxes.rotated_boxes(count) if rotated else boxes.horizontal_boxes(count) - 15
        rois = torch.cat([boxes.integers(shape[0], count, 1), fields], 1)
        input = draw.normal(*shape)
        if count == 9:
            input = input.contiguous(memory_format=torch.channels_last)
            rois[0, 2], rois[1, 3], rois[2, 4] = math.nan, -20, 1e4
        yield input, rois, size, scale


def backward_sample(args: Args, before: Args, after: Args) -> Args:
    """The backward call that follows a forward one."""
    input, rois, size = args[:3]
    grad = Draw(input.dtype, input.device, seed=2).normal(len(rois), input.shape[1], *size)
    return grad, rois, *before, list(input.shape), is_channels_last(input), *after


def some_channels(pooled: Any, channels: int, chosen: list[int]) -> Any:
    """Of a pooled tensor that has one or more blocks of ``channels``. Anything else stays."""
    if not isinstance(pooled, Tensor) or pooled.dim() != 4:
        return pooled
    return pooled[:, [block + c for block in range(0, pooled.shape[1], channels) for c in chosen]]


def pick_channels(channels: int, group: int, rng: random.Random) -> list[int]:
    groups = pick(channels // group, max(_CHECKED_CHANNELS // group, 1), rng)
    return [number * group + place for number in groups for place in range(group)]


def is_small(rois: Tensor, features: Tensor) -> bool:
    """Whether the reference can take a whole call."""
    return len(rois) <= CHECKED_ROIS and features.numel() < 100_000


def shrink(
    args: Args, outputs: Outputs, rng: random.Random, group: int = 1
) -> tuple[Args, Outputs]:
    """Some channels of some RoIs. Each run of ``group`` channels stays together."""
    input, rois = args[:2]
    if is_small(rois, input):
        return args, outputs
    rows = pick(len(rois), CHECKED_ROIS, rng)
    chosen = pick_channels(input.shape[1], group, rng)
    parts = (some_channels(o[rows] if o.dim() == 4 else o, input.shape[1], chosen) for o in outputs)
    return (input[:, chosen], rois[rows], *args[2:]), tuple(parts)


def shrink_backward(
    args: Args, outputs: Outputs, rng: random.Random, group: int = 1
) -> tuple[Args, Outputs]:
    """Some channels of one image. A cell's gradient sums over all the RoIs of its image."""
    rois, (grad_input,) = args[1], outputs
    if len(rois) == 0 or is_small(rois, grad_input):
        return args, outputs
    images, channels, height, width = grad_input.shape
    image = image_of(rois[rng.randrange(len(rois))].tolist(), images) or 0
    rows, chosen = rois[:, 0].floor() == image, pick_channels(channels, group, rng)
    cut = [some_channels(a, channels, chosen)[rows] if isinstance(a, Tensor) else a for a in args]
    cut[1][:, 0] = 0
    cut[_size_place(args)] = [1, len(chosen), height, width]
    return tuple(cut), (grad_input[image : image + 1, chosen],)


def cost(input: Tensor, rois: Tensor, size: Sequence[int], flops: int, record_bytes: int) -> Cost:
    """For so much arithmetic, and so large a record, for each element of the result.

    The cells that the RoIs cover would need a synchronisation to count. One for each element, and
    at most the map, stands in for them.
    """
    elements = len(rois) * input.shape[1] * math.prod(size)
    moved = (elements + min(elements, input.numel())) * input.element_size()
    return Cost(moved + elements * record_bytes + nbytes(rois), elements * flops)


def cost_backward(args: Args, flops: int) -> Cost:
    written = math.prod(args[_size_place(args)]) * args[0].element_size()
    read = nbytes(*(arg for arg in args if isinstance(arg, Tensor)))
    return Cost(read + written, args[0].numel() * flops)

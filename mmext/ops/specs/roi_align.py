"""The shapes, gradients, references and specs of both forms of RoIAlign."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.dispatch import operator, register_fake
from ..runtime.gradients import gradients_by_autograd
from ..runtime.registry import register_spec
from ..runtime.tensors import compute_type
from ..spec import Args, Cost, Outputs, Pair
from . import roi

HORIZONTAL = operator("roi_align")
HORIZONTAL_BACKWARD = operator("roi_align_backward")
ROTATED = operator("roi_align_rotated")
ROTATED_BACKWARD = operator("roi_align_rotated_backward")


def _fake(input: Tensor, rois: Tensor, size: Sequence[int], *settings: Any) -> Outputs:
    points = roi.fake_pooled(input, rois, size, 2) if settings[2] == "max" else input.new_empty(0)
    return roi.fake_pooled(input, rois, size), points.to(compute_type(input))


register_fake(HORIZONTAL, _fake)


def fake_rotated(input: Tensor, rois: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    return roi.fake_pooled(input, rois, size)


register_fake(ROTATED, fake_rotated)


def _backward_arguments(
    points: Tensor, scale: float, ratio: int, mode: str, aligned: bool
) -> tuple[Args, Args]:
    return (points if mode == "max" else None,), (scale, ratio, aligned)


roi.register_backward(HORIZONTAL, HORIZONTAL_BACKWARD, _backward_arguments)
roi.register_backward(ROTATED, ROTATED_BACKWARD, lambda _, *settings: ((), settings))


class _Samples(NamedTuple):
    """Those of one RoI that are on the map, in row order, and how many a bin has in all."""

    image: int
    bins: Tensor
    ys: Tensor
    xs: Tensor
    per_bin: float


def _samples_of(
    input: Tensor,
    rois: Tensor,
    size: Sequence[int],
    scale: float,
    ratio: int,
    aligned: bool,
    clockwise: bool = False,
) -> Iterator[tuple[int, _Samples]]:
    """For each RoI that reads the map, its number and its samples."""
    images, _, height, width = input.shape
    for number, fields in enumerate(rois.tolist()):
        if (image := roi.image_of(fields, images)) is None:
            continue
        x, y, w, h = fields[1:5]
        rotated = len(fields) == 6
        sides = [side * scale for side in ((w, h) if rotated else (w - x, h - y))]
        x, y = (v * scale - 0.5 * aligned for v in (x, y))
        if not math.isfinite(x + y + sum(sides)):
            continue
        angle = (fields[5] if clockwise else -fields[5]) if rotated else 0.0
        cos, sin = math.cos(angle), math.sin(angle)

        # Along each side, the samples within the map's diagonal of its first cell.
        per_bin, bins, distances = 1.0, [], []
        for side, count, corner in zip(
            sides, size[::-1], (-x * cos - y * sin, x * sin - y * cos), strict=True
        ):
            side = side if aligned else max(side, 1.0)
            each = float(ratio if ratio > 0 else max(math.ceil(side / count - roi.SLACK), 0))
            step, shift = side / max(each * count, 1), 0.5 - rotated * each * count / 2
            first, most = 0.0, each * count
            if ratio <= 0 and each > 1:
                reach = math.hypot(height, width) + 2
                first, most = max((corner - reach) / step - shift, 0.0) // 1, 2 * reach / step + 2
            k = first + torch.arange(int(most), dtype=torch.float64, device=input.device)
            k = k[k < each * count]
            per_bin *= each
            bins.append((k // max(each, 1)).long().clamp(max=count - 1))
            distances.append((k + shift) * step)

        u, v = distances[0][None], distances[1][:, None]
        ys, xs = y + u * sin + v * cos, x + u * cos - v * sin
        on_map = (ys.minimum(xs) >= -1 - roi.SLACK) & (
            (ys - height).maximum(xs - width) <= roi.SLACK
        )
        ys, xs = ys[on_map].clamp(0, height - 1), xs[on_map].clamp(0, width - 1)
        yield (
            number,
            _Samples(image, (bins[1][:, None] * size[1] + bins[0])[on_map], ys, xs, per_bin),
        )


def _interpolate(planes: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
    """``[C, H, W]`` at ``[S]`` or ``[C, S]`` points on the map, as ``[C, S]``."""
    channels, height, width = planes.shape
    top, left = ys.floor(), xs.floor()
    result = planes.new_zeros(())
    for y, share_y in ((top, 1 - (ys - top)), ((top + 1).clamp(max=height - 1), ys - top)):
        for x, share_x in ((left, 1 - (xs - left)), ((left + 1).clamp(max=width - 1), xs - left)):
            cells = (y * width + x).long().expand(channels, -1)
            result = result + planes.flatten(1).gather(1, cells) * (share_y * share_x)
    return result


def _stacked(input: Tensor, count: int, size: Sequence[int], parts: dict[int, Tensor]) -> Tensor:
    """Joins ``[C, bins]`` results by RoI. The empty sum keeps the whole tied to ``input``."""
    zeros = input.new_zeros(input.shape[1], math.prod(size)) + input[:0].sum()
    joined = torch.stack([parts.get(number, zeros) for number in range(count + 1)])[:count]
    return joined.unflatten(2, size)


def mean_of_samples(input: Tensor, rois: Tensor, size: Sequence[int], *settings: Any) -> Tensor:
    input = input.double()
    images, empty = input.unbind(), input.new_zeros(input.shape[1], math.prod(size))
    parts = {
        number: empty.index_add(1, s.bins, _interpolate(images[s.image], s.ys, s.xs))
        / max(s.per_bin, 1)
        for number, s in _samples_of(input, rois, size, *settings)
    }
    return _stacked(input, len(rois), size, parts)


def _maximum(input: Tensor, rois: Tensor, size: Sequence[int], *settings: Any) -> Outputs:
    channels, count = input.shape[1], math.prod(size)
    output = input.new_zeros((len(rois), channels, count), dtype=torch.float64)
    points = output.new_full((len(rois), 2, channels, count), -1)
    for number, s in _samples_of(input, rois, size, *settings):
        values = _interpolate(input[s.image].double(), s.ys, s.xs)
        for bin in s.bins.unique().tolist():
            own = (s.bins == bin).nonzero()[:, 0]
            winners = own[values[:, own].argmax(1)]
            best = values.gather(1, winners[:, None])[:, 0]
            real = ~(best < 0) | (len(own) == s.per_bin)  # A sample off the map is zero.
            output[number, :, bin] = best.where(real, 0)
            points[number, :, :, bin] = torch.stack([s.ys[winners], s.xs[winners]]).where(real, -1)
    return output.unflatten(2, size), points.flatten(1, 2).unflatten(2, size)


def _at_points(input: Tensor, rois: Tensor, points: Tensor) -> Tensor:
    """The input where each maximum was sampled, or 0 where none was."""
    input = input.double()
    images, (height, width) = input.unbind(), input.shape[2:]
    parts = {}
    for number, fields in enumerate(rois.tolist()):
        if (image := roi.image_of(fields, len(images))) is not None:
            ys, xs = points[number].double().flatten(1).chunk(2)
            real = (ys >= 0) & (ys <= height) & (xs >= -1) & (xs <= width)
            ys, xs = ys.where(real, 0).clamp(0, height - 1), xs.where(real, 0).clamp(0, width - 1)
            parts[number] = _interpolate(images[image], ys, xs).where(real, 0)
    return _stacked(input, len(rois), points.shape[2:], parts)


def _reference(
    input: Tensor,
    rois: Tensor,
    size: Sequence[int],
    scale: float,
    ratio: int,
    mode: str,
    aligned: bool,
) -> Outputs:
    if mode == "max":
        return _maximum(input, rois, size, scale, ratio, aligned)
    return mean_of_samples(input, rois, size, scale, ratio, aligned), input.new_empty(0)


def _reference_backward(
    grad: Tensor,
    rois: Tensor,
    points: Tensor | None,
    input_size: Sequence[int],
    _: bool,
    *settings: Any,
) -> Outputs:
    def forward(input: Tensor) -> Tensor:
        if points is None:
            return mean_of_samples(input, rois, grad.shape[2:], *settings)
        return _at_points(input, rois, points)

    return gradients_by_autograd(forward, [grad.new_zeros(input_size)], grad, [True])


def _compare(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
    """Where two samples all but tie for a maximum, the point of either is right."""
    points = expected[1]
    if points.numel() and actual[1].shape == points.shape:
        gap = (_at_points(args[0], args[1], actual[1]) - expected[0]).abs()
        tied = gap <= 1e-4 * expected[0].nan_to_num(0, 0, 0).abs().mean()
        points = actual[1].double().where(tied.repeat(1, 2, 1, 1), points)
    return [Pair(actual[0], expected[0]), Pair(actual[1], points)]


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    settings = (0, "avg", True), (2, "max", True), (2, "avg", False), (0, "max", False)
    return roi.with_settings(roi.sample_calls(dtype, device, rotated=False), *settings)


def _samples_backward(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    for args in _samples(dtype, device):
        points = _reference(*args)[1].to(compute_type(args[0]))
        yield roi.backward_sample(args, *_backward_arguments(points, *args[3:]))


def _samples_rotated(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    calls = roi.sample_calls(dtype, device, rotated=True)
    return roi.with_settings(calls, (0, True, True), (2, False, False))


def sampling_flops(ratio: int) -> int:
    """For an element: four products and sums for each sample, of which a bin has at least one."""
    return 8 * max(ratio, 1) ** 2


def _cost(input: Tensor, rois: Tensor, size: Sequence[int], *settings: Any) -> Cost:
    point_bytes = 2 * compute_type(input).itemsize * (settings[2] == "max")
    return roi.cost(input, rois, size, sampling_flops(settings[1]), point_bytes)


register_spec(HORIZONTAL, _reference, _cost, _samples, compare=_compare, shrink=roi.shrink)
register_spec(
    HORIZONTAL_BACKWARD,
    reference=_reference_backward,
    cost=lambda *args: roi.cost_backward(args, sampling_flops(args[6] if args[2] is None else 1)),
    samples=_samples_backward,
    shrink=roi.shrink_backward,
)
register_spec(ROTATED, mean_of_samples, _cost, _samples_rotated, shrink=roi.shrink)
register_spec(
    ROTATED_BACKWARD,
    reference=lambda grad, rois, *rest: _reference_backward(grad, rois, None, *rest),
    cost=lambda *args: roi.cost_backward(args, sampling_flops(args[5])),
    samples=lambda dtype, device: (
        roi.backward_sample(args, (), args[3:]) for args in _samples_rotated(dtype, device)
    ),
    shrink=roi.shrink_backward,
)

"""How far underflow can move MMCV's results in float16, beyond what it does to mmext's.

mmext's kernels sum in float32. MMCV's round every product to the tensors' type before they add
it, which moves each that is subnormal by up to half an ULP. The bounds here are in ULPs of a
subnormal, and come from reading its kernels.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mmext.ops.runtime.accuracy import can_underflow
from mmext.ops.runtime.observers import as_tuple
from mmext.ops.spec import Args, OpSpec, Outputs, Pair

# For each value that mmext rounds: the four products of a bilinear sample, and one with a factor.
_ROUNDINGS = 5

Bounds = Sequence[Tensor | float]


def with_underflow(spec: OpSpec) -> OpSpec:
    """A spec of mmext's, with the allowance for underflow that MMCV's kernel needs."""
    bounds_of = _BACKWARD_BOUNDS.get(spec.name) if spec.direction == "backward" else None

    def compare(args: Args, actual: Outputs, expected: Outputs) -> Sequence[Pair]:
        pairs = spec.compare(args, actual, expected)
        if not can_underflow(args):
            return pairs
        terms = bounds_of(spec, args) if bounds_of else [0.0] * len(pairs)
        return [
            pair._replace(underflow=_ROUNDINGS * (pair.underflow + 1) + more)
            for pair, more in zip(pairs, terms, strict=True)
        ]

    return dataclasses.replace(spec, compare=compare)


def _samples_near(weights: Tensor) -> Tensor:
    """At least the number of samples that touch each cell, from the sum of their weights there.

    A sample's weights sum to one, over cells that are all neighbours.
    """
    if not weights.numel():
        return weights
    return 9 * torch.nn.functional.avg_pool2d(weights, 3, 1, 1)


def _roi_bounds(scale_at: int, *, terms: int = 1) -> Callable[[OpSpec, Args], Bounds]:
    """``scale_at`` is the argument index of the spatial scale, which the sampling ratio follows."""

    def bounds(spec: OpSpec, args: Args) -> Bounds:
        (grad, rois), (scale, ratio) = args[:2], args[scale_at : scale_at + 2]
        sides = rois[:, 3:5].double() - (rois[:, 1:3] if rois.shape[1] == 5 else 0)
        width, height = (sides.abs() * scale).unbind(1)
        samples = (height / grad.shape[2] + 1) * (width / grad.shape[3] + 1)
        samples = samples.fill_(ratio**2) if ratio > 0 else samples
        # The reference divides by a bin's samples. So does MMCV, after one rounding of its two.
        steps = (terms * (samples + 1) / 2).to(grad.dtype).view(-1, 1, 1, 1).expand_as(grad)
        return [_samples_near(as_tuple(spec.reference(steps, *args[1:]))[0])]

    return bounds


def _feature_align_bounds(spec: OpSpec, args: Args) -> Bounds:
    halves = torch.full_like(args[0], 0.5)
    return [_samples_near(as_tuple(spec.reference(halves, *args[1:]))[0])]


def _convolution_bounds(spec: OpSpec, args: Args) -> Bounds:
    grad, input, offset, *masks, weight = args[:-6]
    *settings, groups, deform_groups, wanted = args[-6:]
    halves, ones = torch.full_like(grad, 0.5), map(torch.ones_like, masks)
    means = torch.full_like(weight, groups / len(weight), dtype=torch.float64)
    only_input = [wanted[0]] + [False] * (len(wanted) - 1)
    weights, *_ = spec.reference(
        halves, input, offset, *ones, means, *settings, groups, deform_groups, only_input
    )
    # The gradients of an offset and of a mask have two roundings for each channel.
    per_point = [input.shape[1] / deform_groups] * (1 + len(masks))
    return [_samples_near(weights), *per_point, *[0.0] * (1 + len(masks))]


def _chamfer_bounds(spec: OpSpec, args: Args) -> Bounds:
    """A point gets a term from each point of the other set whose nearest it is."""
    return [
        own.new_zeros(own.shape).scatter_add(1, other.long(), torch.ones_like(other))[..., None] / 2
        for own, other in (args[4:6], args[5:3:-1])
    ]


def _attention_bounds(spec: OpSpec, args: Args) -> Bounds:
    """A key gets a term from each sample near it, and a sample some from each channel."""
    grad, value, shapes, starts, locations, weights = args
    ones, halves = torch.ones_like(weights), torch.full_like(grad, 0.5)
    near = spec.reference(halves, value, shapes, starts, locations, ones)[0][..., 0].mT.clone()
    for (height, width), start in zip(shapes.tolist(), starts.tolist(), strict=True):
        level = near[..., start : start + height * width].unflatten(2, (height, width))
        level.copy_(_samples_near(level))
    per_sample = _ROUNDINGS * value.shape[3] / 2
    return [near.mT[..., None], per_sample * shapes.flip(1)[:, None], per_sample]


_BACKWARD_BOUNDS: dict[str, Callable[[OpSpec, Args], Bounds]] = {
    "chamfer_distance": _chamfer_bounds,
    "deform_conv2d": _convolution_bounds,
    "modulated_deform_conv2d": _convolution_bounds,
    "ms_deform_attn": _attention_bounds,
    "riroi_align_rotated": _roi_bounds(4, terms=2),  # A sample is shared by two orientations.
    "roi_align": _roi_bounds(5),
    "roi_align_rotated": _roi_bounds(4),
    "rotated_feature_align": _feature_align_bounds,
}

"""The filter rotation of Oriented Response Networks (Zhou et al., 2017)."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .runtime.dispatch import call_backward, operator, register_fake, register_gradient
from .runtime.gradients import gradients_by_autograd, refuse_tangents
from .runtime.registry import register_spec
from .spec import Args, Cost, Outputs, by_rule, nbytes
from .specs.samples import Draw

_FORWARD = operator("active_rotated_filter")
_BACKWARD = operator("active_rotated_filter_backward")

# The outer taps of a 3x3 filter, clockwise from the top left.
_RING = (0, 1, 2, 5, 8, 7, 6, 3)
_CHECKED_ELEMENTS = 100_000


def active_rotated_filter(input: Tensor, indices: Tensor) -> Tensor:
    """Expand each filter into its rotated copies.

    It only moves data, so it is bit-exact, NaN and infinity included. The gradient of an entry is
    the sum of its copies' gradients. Unlike MMCV, it checks ``indices`` and takes strided tensors.

    Args:
        input: ``[O, I, P, k, k]``, with P orientations. It must not be empty.
        indices: int32 ``[P, k, k, R]``, with R rotations: where each entry of a filter goes,
            counted from 1. :func:`rotation_indices` builds it, and says which sizes are accepted.

    Returns:
        ``[O * R, I * P, k, k]``, with the R copies of a filter next to each other.

    Example:
        >>> import torch
        >>> from mmext.ops import active_rotated_filter, rotation_indices
        >>> active_rotated_filter(torch.rand(4, 16, 1, 3, 3), rotation_indices(1, 8)).shape
        torch.Size([32, 16, 3, 3])
    """
    refuse_tangents("active_rotated_filter", input)
    return _FORWARD(input, indices)


def rotation_indices(orientations: int, rotations: int, kernel_size: int = 3) -> Tensor:
    """The table for :func:`active_rotated_filter`: int32 ``[orientations, k, k, rotations]``.

    A step of 45 degrees moves the outer taps one place clockwise, and rotation ``r`` moves
    orientation ``p`` to ``(p + r * orientations // rotations) % orientations``.

    Args:
        orientations: A power of two up to 128.
        rotations: 1, 2, 4 or 8.
        kernel_size: 1 or 3.

    Returns:
        The position, counted from 1, of each entry of a filter in each rotated copy.
    """
    for name, value, allowed in (
        ("orientations", orientations, (1, 2, 4, 8, 16, 32, 64, 128)),
        ("rotations", rotations, (1, 2, 4, 8)),
        ("kernel_size", kernel_size, (1, 3)),
    ):
        if not isinstance(value, int) or value not in allowed:
            raise ValueError(f"rotation_indices: {name} must be one of {allowed}, got {value!r}")

    def target(plane: int, tap: int, rotation: int) -> int:
        if kernel_size == 3 and tap in _RING:
            tap = _RING[(_RING.index(tap) + rotation * 8 // rotations) % 8]
        plane = (plane + rotation * orientations // rotations) % orientations
        return plane * kernel_size**2 + tap + 1

    table = [
        [target(plane, tap, rotation) for rotation in range(rotations)]
        for plane in range(orientations)
        for tap in range(kernel_size**2)
    ]
    return torch.tensor(table, dtype=torch.int32).view(orientations, kernel_size, kernel_size, -1)


def _copies_shape(input: Tensor, indices: Tensor) -> tuple[int, ...]:
    outputs, inputs, orientations, *taps = input.shape
    return (outputs * indices.shape[3], inputs * orientations, *taps)


def _filters_shape(copies: Tensor, indices: Tensor) -> tuple[int, ...]:
    orientations, height, width, rotations = indices.shape
    outputs, inputs = copies.shape[0] // rotations, copies.shape[1] // orientations
    return (outputs, inputs, orientations, height, width)


def _fake(input: Tensor, indices: Tensor) -> Tensor:
    return input.new_empty(_copies_shape(input, indices))


register_fake(_FORWARD, _fake)


def _fake_backward(grad_output: Tensor, indices: Tensor) -> Tensor:
    return grad_output.new_empty(_filters_shape(grad_output, indices))


register_fake(_BACKWARD, _fake_backward)


def _save(ctx: Any, inputs: Args, output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _gradient(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
    return call_backward(_BACKWARD, grad_output, *ctx.saved_tensors), None


register_gradient(_FORWARD, _gradient, _save)


def _reference(input: Tensor, indices: Tensor) -> Tensor:
    entries = input.flatten(2)
    copies = [entries[..., column.argsort()] for column in indices.flatten(0, 2).T]
    return torch.stack(copies, 1).reshape(_copies_shape(input, indices))


def _reference_backward(grad_output: Tensor, indices: Tensor) -> Outputs:
    filters = grad_output.new_zeros(_filters_shape(grad_output, indices))
    return gradients_by_autograd(lambda x: _reference(x, indices), [filters], grad_output, [True])


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device)
    for planes, rotations, size in ((1, 8, 3), (8, 8, 3), (4, 2, 3), (2, 1, 3), (8, 4, 1)):
        indices = rotation_indices(planes, rotations, size).to(device)
        yield draw.normal(2, 3, planes, size, size), indices
    # Any permutation is allowed, also one that mixes the planes.
    shuffled = draw.normal(18, 4).argsort(0) + 1
    yield draw.normal(3, 2, 2, 3, 3), shuffled.int().view(2, 3, 3, 4)


def _samples_backward(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device, seed=1)
    for input, indices in _samples(dtype, device):
        yield draw.normal(*_copies_shape(input, indices)), indices


def _some_filters(filters: Tensor, copies: Tensor, rng: random.Random) -> tuple[Tensor, Tensor]:
    """A run of neighbouring filters, and their copies."""
    total, rotations = len(filters), len(copies) // len(filters)
    count = min(total, max(1, _CHECKED_ELEMENTS * total // copies.numel()))
    start = rng.randint(0, total - count)
    return filters.narrow(0, start, count), copies.narrow(0, start * rotations, count * rotations)


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    filters, copies = _some_filters(args[0], outputs[0], rng)
    return (filters, args[1]), (copies,)


def _shrink_backward(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    filters, copies = _some_filters(outputs[0], args[0], rng)
    return (copies, args[1]), (filters,)


def _cost(input: Tensor, indices: Tensor) -> Cost:
    return Cost(nbytes(input) * (1 + indices.shape[3]) + nbytes(indices), 0)


def _cost_backward(grad_output: Tensor, indices: Tensor) -> Cost:
    rotations = indices.shape[3]
    moved = nbytes(grad_output, indices) + nbytes(grad_output) // rotations
    return Cost(moved, grad_output.numel() // rotations * (rotations - 1))


register_spec(_FORWARD, _reference, _cost, _samples, compare=by_rule("exact"), shrink=_shrink)
register_spec(
    _BACKWARD, _reference_backward, _cost_backward, _samples_backward, shrink=_shrink_backward
)

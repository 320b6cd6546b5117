"""The distances between two sets of points in the plane, as Oriented RepPoints uses them."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .runtime.dispatch import operator, register_fake, register_gradient
from .runtime.gradients import gradients_by_autograd, refuse_tangents
from .runtime.registry import register_spec
from .runtime.tensors import compute_type
from .spec import Args, Cost, Outputs, Pair, nbytes, pick
from .specs.samples import Draw

_FORWARD = operator("chamfer_distance")
_BACKWARD = operator("chamfer_distance_backward")

_CHECKED_PAIRS = 100_000
_PAIRS_AT_ONCE = 1 << 20
# Float32 cannot tell apart two distances that differ by less than this share.
_DOUBT = 1e-6


def chamfer_distance(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each point of two sets, the squared distance to the nearest point of the other.

    The first of several nearest points wins, and a NaN wins over all, so that it shows. If the
    other set is empty the distance is infinite, with the index -1 and no gradient.

    Args:
        xyz1: ``[B, N, 2]``.
        xyz2: ``[B, M, 2]``.

    Returns:
        The squared distances, ``[B, N]`` and ``[B, M]``, and the int32 indices of those nearest
        points, in the same shapes. Distances are float64 if either set is, and otherwise float32.
    """
    refuse_tangents("chamfer_distance", xyz1, xyz2)
    return _FORWARD(xyz1, xyz2)


def _fake(xyz1: Tensor, xyz2: Tensor) -> Outputs:
    types = (compute_type(xyz1, xyz2), torch.int32)
    return tuple(xyz.new_empty(xyz.shape[:2], dtype=t) for t in types for xyz in (xyz1, xyz2))


register_fake(_FORWARD, _fake)


def _fake_backward(_: Tensor, __: Tensor, xyz1: Tensor, xyz2: Tensor, *indices: Tensor) -> Outputs:
    return xyz1.new_empty(xyz1.shape), xyz2.new_empty(xyz2.shape)


register_fake(_BACKWARD, _fake_backward)


def _save(ctx: Any, inputs: Args, output: Outputs) -> None:
    ctx.save_for_backward(*inputs, *output[2:])


def _gradient(ctx: Any, grad_dist1: Tensor, grad_dist2: Tensor, *_: Tensor) -> Outputs:
    return _BACKWARD(grad_dist1, grad_dist2, *ctx.saved_tensors)


register_gradient(_FORWARD, _gradient, _save)


def _distances_at(points: Tensor, others: Tensor, indices: Tensor) -> Tensor:
    """An index that is out of range stands for no point, which is infinitely far."""
    count = others.shape[1]
    real = ((indices >= 0) & (indices < count))[..., None]
    padded = torch.nn.functional.pad(others.double(), (0, 0, 0, 1))
    nearest = padded.gather(1, indices[..., None].long().where(real, count).expand(-1, -1, 2))
    return (points.double() - nearest).where(real, 0).square().where(real, torch.inf).sum(2)


def _nearest(points: Tensor, others: Tensor) -> Tensor:
    if others.numel() == 0:
        return points.new_full(points.shape[:2], -1, dtype=torch.int32)
    parts = points.double().split(max(_PAIRS_AT_ONCE // others.numel(), 1), 1)
    found = [(part[:, :, None] - others[:, None]).square().sum(3).argmin(2) for part in parts]
    return torch.cat(found, 1).int()


def _reference(xyz1: Tensor, xyz2: Tensor) -> Outputs:
    idx1, idx2 = _nearest(xyz1, xyz2), _nearest(xyz2, xyz1)
    return _distances_at(xyz1, xyz2, idx1), _distances_at(xyz2, xyz1, idx2), idx1, idx2


def _reference_backward(
    grad1: Tensor, grad2: Tensor, xyz1: Tensor, xyz2: Tensor, idx1: Tensor, idx2: Tensor
) -> Outputs:
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([_distances_at(a, b, idx1), _distances_at(b, a, idx2)], 1)

    return gradients_by_autograd(forward, [xyz1, xyz2], torch.cat([grad1, grad2], 1), [True, True])


def _compare(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
    """Where two points all but tie for the nearest, the index of either is right."""
    pairs = []
    for side, sets in enumerate((args, args[::-1])):
        least, given, right = expected[side], actual[2 + side], expected[2 + side]
        if given.shape == right.shape:
            reached = _distances_at(sets[0], sets[1], given)
            tied = (reached <= least * (1 + _DOUBT)) | least.to(actual[side].dtype).isinf()
            right = given.where(tied, right)
        pairs += [Pair(actual[side], least), Pair(given, right, "exact")]
    return pairs


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device)
    for sets, first, second in ((2, 5, 3), (3, 40, 70), (1, 1, 17), (0, 4, 4)):
        yield draw.normal(sets, first, 2), draw.normal(sets, second, 2)


def _samples_backward(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    for sets in _samples(dtype, device):
        draw = Draw(compute_type(*sets), device, seed=1)
        yield *(draw.normal(*xyz.shape[:2]) for xyz in sets), *sets, *_reference(*sets)[2:]


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """Some of the pairs of sets."""
    pairs = args[0].shape[1] * args[1].shape[1]
    chosen = pick(len(args[0]), max(_CHECKED_PAIRS // max(pairs, 1), 1), rng)
    return tuple(arg[chosen] for arg in args), tuple(output[chosen] for output in outputs)


def _cost(xyz1: Tensor, xyz2: Tensor) -> Cost:
    written = (xyz1.numel() + xyz2.numel()) // 2 * (compute_type(xyz1, xyz2).itemsize + 4)
    return Cost(nbytes(xyz1, xyz2) + written, 5 * xyz1.numel() // 2 * xyz2.shape[1])


def _cost_backward(*args: Tensor) -> Cost:
    return Cost(nbytes(*args, *args[2:4]), 8 * (args[0].numel() + args[1].numel()))


register_spec(_FORWARD, _reference, _cost, _samples, compare=_compare, shrink=_shrink)
register_spec(_BACKWARD, _reference_backward, _cost_backward, _samples_backward, shrink=_shrink)

"""The chamfer distance."""

import torch
from torch import Tensor

from ..runtime.checks import INT32_MAX, bad_value, expect_floating, expect_int32, expect_shape
from ..runtime.dispatch import define
from ..runtime.library import Entry
from ..runtime.tensors import cast, compute_type, dense, new_tensor

_FORWARD = Entry("chamfer_distance")
_BACKWARD = Entry("chamfer_distance_backward")


@define(
    "chamfer_distance(Tensor xyz1, Tensor xyz2) -> (Tensor, Tensor, Tensor, Tensor)",
    differentiable=True,
)
def forward(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, ...]:
    first, second = _checked_points(xyz1, xyz2)
    (dist1, idx1), (dist2, idx2) = _nearest(first, second), _nearest(second, first)
    return dist1, dist2, idx1, idx2


@define(
    "chamfer_distance_backward(Tensor grad_dist1, Tensor grad_dist2, Tensor xyz1, Tensor xyz2, "
    "Tensor idx1, Tensor idx2) -> (Tensor, Tensor)"
)
def backward(
    grad_dist1: Tensor, grad_dist2: Tensor, xyz1: Tensor, xyz2: Tensor, idx1: Tensor, idx2: Tensor
) -> tuple[Tensor, Tensor]:
    first, second = _checked_points(xyz1, xyz2)
    one = _checked_side(first, "grad_dist1", grad_dist1, "idx1", idx1)
    other = _checked_side(second, "grad_dist2", grad_dist2, "idx2", idx2)
    grad1, grad2 = new_tensor(first, *first.shape), new_tensor(second, *second.shape)
    _BACKWARD(first, first.shape[0], *one, *other, grad1)
    _BACKWARD(first, first.shape[0], *other, *one, grad2)
    return cast(grad1, xyz1.dtype), cast(grad2, xyz2.dtype)


def _checked_points(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, Tensor]:
    def is_sets(shape: torch.Size) -> bool:
        return len(shape) == 3 and shape[1] <= INT32_MAX and shape[2] == 2

    first, second = xyz1.shape, xyz2.shape
    if not is_sets(first):
        raise bad_value("xyz1", "of shape [B, N, 2], with N below 2^31", first)
    if not is_sets(second) or second[0] != first[0]:
        raise bad_value("xyz2", f"of shape [{first[0]}, M, 2], with M below 2^31", second)
    expect_floating("xyz1", xyz1)
    expect_floating("xyz2", xyz2)
    dtype = compute_type(xyz1, xyz2)
    return dense(xyz1, dtype), dense(xyz2, dtype)


def _nearest(points: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    sets, count, _ = points.shape
    distances = new_tensor(points, sets, count)
    nearest = new_tensor(points, sets, count, dtype=torch.int32)
    _FORWARD(points, sets, count, others.shape[1], points, others, distances, nearest)
    return distances, nearest


def _checked_side(
    points: Tensor, grad_name: str, grad: Tensor, index_name: str, index: Tensor
) -> tuple[int, Tensor, Tensor, Tensor]:
    sets, count, _ = points.shape
    expect_shape(grad_name, grad, (sets, count))
    expect_floating(grad_name, grad)
    expect_shape(index_name, index, (sets, count))
    expect_int32(index_name, index)
    return count, points, dense(grad, points.dtype), index.contiguous()

"""The overlap of rotated boxes."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor

from .runtime.dispatch import operator, register_fake
from .runtime.registry import register_spec
from .runtime.tensors import compute_type
from .spec import Args, Cost, Outputs, by_rule, nbytes, pick
from .specs.samples import Draw

_IOU = operator("box_iou_rotated")

# Two differences, two squares and their sum, and the reach squared: all that a distant pair needs.
FLOPS_PER_PAIR = 7
_CHECKED_SIDE = 48


def box_iou_rotated(
    bboxes1: Tensor,
    bboxes2: Tensor,
    mode: str = "iou",
    aligned: bool = False,
    clockwise: bool = True,
) -> Tensor:
    """Intersection over union of rotated boxes, in [0, 1] and within 1e-5 of the exact answer.

    A box with no area, a negative side or a field that is not finite overlaps nothing. The result
    has no gradient, and autocast does not lower its precision.

    Args:
        bboxes1: ``[N, 5]``, as ``(cx, cy, w, h, angle)`` with the angle in radians.
        bboxes2: ``[M, 5]``.
        mode: ``'iou'``, or ``'iof'`` for the intersection over the area of the first box.
        aligned: Pair box ``i`` with box ``i`` only. N must equal M.
        clockwise: Whether a positive angle turns a box clockwise on screen, where y points down.

    Returns:
        ``[N, M]``, or ``[N]`` if aligned: float64 if either input is, and otherwise float32.

    Example:
        >>> import torch
        >>> from mmext.ops import box_iou_rotated
        >>> boxes = torch.tensor([[0.0, 0, 4, 2, 0], [0, 0, 4, 2, torch.pi / 2]])
        >>> box_iou_rotated(boxes[:1], boxes)
        tensor([[1.0000, 0.3333]])
    """
    return _IOU(bboxes1, bboxes2, mode, aligned, clockwise)


def _result_like(first: Tensor, second: Tensor, aligned: bool) -> tuple[list[int], torch.dtype]:
    shape = [first.shape[0]] if aligned else [first.shape[0], second.shape[0]]
    return shape, compute_type(first, second)


def _fake(
    bboxes1: Tensor,
    bboxes2: Tensor,
    mode: str = "iou",
    aligned: bool = False,
    clockwise: bool = True,
) -> Tensor:
    shape, dtype = _result_like(bboxes1, bboxes2, aligned)
    return bboxes1.new_empty(shape, dtype=dtype)


register_fake(_IOU, _fake)


def _rotate(points: Tensor, angle: Tensor) -> Tensor:
    """``[N, K, 2]`` points, each row rotated about the origin by its angle."""
    cos, sin, (x, y) = angle.cos()[:, None], angle.sin()[:, None], points.unbind(-1)
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1)


def _clip(polygons: Tensor, axis: int, sign: int, bound: Tensor) -> Tensor:
    """A Sutherland-Hodgman step: keep of ``[N, K, 2]`` polygons ``sign * p[axis] <= bound``."""
    depth = bound[:, None] - sign * polygons[..., axis]
    next_depth, next_points = depth.roll(-1, 1), polygons.roll(-1, 1)
    crossings = torch.lerp(polygons, next_points, (depth / (depth - next_depth))[..., None])
    crossings[..., axis] = sign * bound[:, None]
    points = torch.stack([polygons, crossings], 2).flatten(1, 2)
    real = torch.stack([depth >= 0, (depth >= 0) != (next_depth >= 0)], 2).flatten(1)
    order = real.int().argsort(dim=1, descending=True, stable=True)
    order = order[:, : max(1, int(real.sum(1).max()))]
    points, real = points.take_along_dim(order[..., None], 1), real.take_along_dim(order, 1)
    # Short polygons repeat their first point, and empty ones shrink to the origin.
    first = points[:, :1].where(real[:, :1, None], 0)
    return points.where(real[..., None], first)


def _paired_reference(a: Tensor, b: Tensor, mode: str) -> Tensor:
    """For float64 pairs of boxes that have an area."""
    unit = (a[:, 2:4].amax(1).sqrt() * b[:, 2:4].amax(1).sqrt())[:, None]
    size_a, size_b = a[:, 2:4] / unit, b[:, 2:4] / unit
    # Subtracting a huge angle would round the other one away.
    angle_a, angle_b = (
        x.where(x.abs() < 100, torch.atan2(x.sin(), x.cos())) for x in (a[:, 4], b[:, 4])
    )
    corners = a.new_tensor([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]]) * size_b[:, None]
    centres = ((b[:, :2] - a[:, :2]) / unit)[:, None]
    polygons = _rotate(corners, angle_b - angle_a) + _rotate(centres, -angle_a)
    for axis in (0, 1):
        for sign in (1, -1):
            polygons = _clip(polygons, axis, sign, size_a[:, axis] / 2)
    x, y = polygons.unbind(-1)
    shared = (x * y.roll(-1, 1) - y * x.roll(-1, 1)).sum(1).abs() / 2
    whole = size_a.prod(1) if mode == "iof" else size_a.prod(1) + size_b.prod(1) - shared
    return (shared / whole).clamp(0, 1)


def reference(
    bboxes1: Tensor,
    bboxes2: Tensor,
    mode: str = "iou",
    aligned: bool = False,
    clockwise: bool = True,
) -> Tensor:
    """:func:`box_iou_rotated` by clipping polygons in float64."""
    a, b = bboxes1.double(), bboxes2.double()
    signs = a.new_tensor([1, 1, 1, 1, 1 if clockwise else -1])
    a, b = a * signs, b * signs
    if not aligned:
        a, b = torch.broadcast_tensors(a[:, None], b[None])
    distance = torch.hypot(*(a[..., :2] - b[..., :2]).unbind(-1))
    near = 2 * distance <= a[..., 2].hypot(a[..., 3]) + b[..., 2].hypot(b[..., 3])
    for boxes in (a, b):
        near &= boxes.isfinite().all(-1) & (boxes[..., 2:4] > 0).all(-1)
    result = a.new_zeros(near.shape)
    if near.any():
        result[near] = _paired_reference(a[near], b[near], mode)
    return result


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    boxes = Draw(dtype, device).rotated_boxes
    yield boxes(19), boxes(37), "iou", False, True
    yield boxes(35), boxes(35), "iof", True, True
    yield boxes(41), boxes(1), "iof", False, False
    yield boxes(0), boxes(3), "iou", False, True
    odd = boxes(6)
    odd[0, 0], odd[1, 2], odd[2, 3], odd[3, 4], odd[4, 3] = torch.nan, 0, -1, torch.inf, 1e-3
    yield odd, odd, "iou", False, True


def shrink_pairs(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """For an operator with a result for each pair of rows of its first two arguments."""
    first, second = args[:2]
    if outputs[0].dim() == 1:  # Aligned.
        rows = pick(len(first), _CHECKED_SIDE**2, rng)
        return (first[rows], second[rows], *args[2:]), (outputs[0][rows],)
    iou = outputs[0]
    if iou.numel() <= _CHECKED_SIDE**2:
        return args, outputs
    # Most pairs of an assignment are far apart, so each chosen box's best match is added.
    rows = pick(len(first), _CHECKED_SIDE, rng)
    columns = pick(len(second), _CHECKED_SIDE, rng)
    rows, columns = (
        sorted({*rows, *iou[:, columns].argmax(0).tolist()}),
        sorted({*columns, *iou[rows].argmax(1).tolist()}),
    )
    return (first[rows], second[columns], *args[2:]), (iou[rows][:, columns],)


def _cost(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, clockwise: bool) -> Cost:
    shape, dtype = _result_like(bboxes1, bboxes2, aligned)
    pairs = torch.Size(shape).numel()
    return Cost(nbytes(bboxes1, bboxes2) + pairs * dtype.itemsize, pairs * FLOPS_PER_PAIR)


register_spec(_IOU, reference, _cost, _samples, compare=by_rule("absolute"), shrink=shrink_pairs)

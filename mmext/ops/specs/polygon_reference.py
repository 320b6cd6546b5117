"""Plain PyTorch for the polygon operators, in float64. Outlines are ``[N, K, 2]``."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# A shape with a larger coordinate is broken, like one with a coordinate that is not finite.
_LARGEST = 1e100


def _points(rows: Tensor) -> tuple[Tensor, Tensor]:
    """``[N, 2K]`` as points, and which rows are valid. The others become zeros."""
    points = rows.double().unflatten(1, (rows.shape[1] // 2, 2))
    sound = (points.abs() <= _LARGEST).flatten(1).all(1)
    return points.where(sound[:, None, None], 0), sound


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _area(outlines: Tensor) -> Tensor:
    spokes = outlines - outlines[:, :1]
    return _cross(spokes, spokes.roll(-1, 1)).sum(1).abs() / 2


def _untangled(quads: Tensor) -> Tensor:
    """An outline that turns twice each way crosses itself. Its corners are sorted by angle."""
    turns = _cross(quads - quads.roll(1, 1), quads.roll(-1, 1) - quads)
    crossed = ((turns > 0).sum(1) == 2) & ((turns < 0).sum(1) == 2)
    x, y = (quads - quads.mean(1, keepdim=True)).unbind(-1)
    in_order = quads.take_along_dim(y.atan2(x).argsort(1)[..., None], 1)
    return in_order.where(crossed[:, None, None], quads)


def _hull(points: Tensor) -> Tensor:
    """The farthest point in each direction. It can change only at the normal of some pair."""
    if not len(points):
        return points
    spokes = (points - points[:, :1]).detach()
    x, y = (spokes[:, :, None] - spokes[:, None]).flatten(1, 2).unbind(-1)
    normals = x.atan2(-y).sort(1).values
    between = (normals + torch.cat([normals[:, 1:], normals[:, :1] + 2 * math.pi], 1)) / 2
    farthest = (torch.stack([between.cos(), between.sin()], -1) @ spokes.mT).argmax(2)
    new = farthest != farthest.roll(1, 1)
    order = new.int().argsort(dim=1, descending=True, stable=True)
    order = order[:, : max(1, int(new.sum(1).max()))]
    corners = farthest.gather(1, order)
    # Short outlines repeat their first corner.
    return points.take_along_dim(corners.where(new.gather(1, order), corners[:, :1])[..., None], 1)


def _slabs(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The middles and widths of upright strips that hold no corner and no crossing."""
    along_a, along_b = (a.roll(-1, 1) - a)[:, :, None], (b.roll(-1, 1) - b)[:, None]
    apart, skew = b[:, None] - a[:, :, None], _cross(along_a, along_b)
    t, u = _cross(apart, along_b) / skew, _cross(apart, along_a) / skew
    crossings = a[:, :, None, 0] + t * along_a[..., 0]
    crossings = crossings.where((t > 0) & (t < 1) & (u >= 0) & (u <= 1), math.inf).flatten(1)
    borders = torch.cat([a[..., 0], b[..., 0], crossings], 1).sort(1).values
    borders = borders[:, : int(borders.isfinite().sum(1).max())]
    borders = borders.minimum(a[..., 0].amax(1, keepdim=True))
    return (borders[:, 1:] + borders[:, :-1]) / 2, borders.diff(dim=1)


def _spans(outlines: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The ends of the stretches of each upright line that lie inside, padded with empty ones."""
    (x0, y0), (x1, y1) = (ends[:, None].unbind(-1) for ends in (outlines, outlines.roll(-1, 1)))
    x = x[..., None]
    cut = (x0 <= x) != (x1 <= x)
    heights = y0 + (x - x0) / (x1 - x0).where(cut, 1) * (y1 - y0)
    heights = heights.where(cut, math.inf).sort(-1).values[..., : int(cut.sum(-1).max())]
    heights = heights.where(heights.isfinite(), 0)
    return heights[..., 0::2], heights[..., 1::2]


def _shared_area(a: Tensor, b: Tensor) -> Tensor:
    """In each strip the shared length is linear in x, and so is its gradient."""
    if not len(a):
        return a.sum((1, 2))
    a, b = a - a[:, :1].detach(), b - a[:, :1].detach()
    if a.requires_grad or b.requires_grad:  # No strip sees an upright edge move.
        shear = a.new_tensor([[1, 0], [1 / math.e, 1]])
        a, b = a @ shear, b @ shear
    middles, widths = _slabs(a.detach(), b.detach())
    (low_a, high_a), (low_b, high_b) = _spans(a, middles), _spans(b, middles)
    high = high_a[..., None].minimum(high_b[..., None, :])
    low = low_a[..., None].maximum(low_b[..., None, :])
    return ((high - low).relu().sum((2, 3)) * widths).sum(1)


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    return (part / whole.where(whole > 0, 1)).where(whole > 0, 0)


def _overlaps(a: Tensor, b: Tensor, mode: str, aligned: bool) -> Tensor:
    area_a, area_b = _area(a), _area(b)
    spread = slice(None) if aligned else (slice(None), None)
    near = (a.amin(1)[spread] < b.amax(1)).all(-1) & (b.amin(1) < a.amax(1)[spread]).all(-1)
    near &= (area_a[spread] > 0) & (area_b > 0)
    places = near.nonzero(as_tuple=True)
    i, j = places[0], places[-1]
    shared = _shared_area(a[i], b[j])
    whole = area_a[i] if mode == "iof" else area_a[i] + area_b[j] - shared
    return a.new_zeros(near.shape).index_put(places, (shared / whole).clamp(0, 1))


def box_iou_quadri(
    bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False
) -> Tensor:
    return _overlaps(
        _untangled(_points(bboxes1)[0]), _untangled(_points(bboxes2)[0]), mode, aligned
    )


def convex_iou(pointsets: Tensor, polygons: Tensor) -> Tensor:
    return _overlaps(_hull(_points(pointsets)[0]), _untangled(_points(polygons)[0]), "iou", False)


def generalized_iou(pointsets: Tensor, polygons: Tensor) -> Tensor:
    (points, sound_points), (quads, sound_quads) = _points(pointsets), _points(polygons)
    hull, quads = _hull(points), _untangled(quads)
    shared = _shared_area(hull, quads).where((_area(hull) > 0) & (_area(quads) > 0), 0)
    either = _area(hull) + _area(quads) - shared
    enclosing = _area(_hull(torch.cat([points, quads], 1)))
    giou = _ratio(shared, either) - _ratio(enclosing - either, enclosing)
    return giou * torch.where(sound_points & sound_quads, 1, math.nan)


def points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    """By the angle that the outline sweeps round the point."""
    (probes, sound), (quads, _) = _points(points), _points(polygons)
    spokes = quads - probes[:, None]
    sines, cosines = _cross(spokes, spokes.roll(-1, 2)), (spokes * spokes.roll(-1, 2)).sum(-1)
    on_outline = ((sines == 0) & (cosines <= 0)).any(2)
    return ((sines.atan2(cosines).sum(2).abs() > math.pi) & ~on_outline & sound[:, None]).float()


def smallest_rectangles(pointsets: Tensor) -> tuple[Tensor, Tensor]:
    """The rectangles along every two of a set's points, ``[N, R, 8]``, and which are smallest."""
    points, sound = _points(pointsets)
    spokes = points - points[:, :1]
    i, j = torch.triu_indices(points.shape[1], points.shape[1], 1, device=points.device)
    axis = torch.view_as_complex((points[:, j] - points[:, i]).contiguous())
    for _ in range(3):
        axis = axis.where((axis.real > 0) & (axis.imag >= 0), axis * 1j)
    axis = axis.sgn().where(axis != 0, 1)[..., None]
    turned = torch.view_as_complex(spokes.contiguous())[:, None] * axis.conj()
    (left, right), (top, bottom) = turned.real.aminmax(dim=2), turned.imag.aminmax(dim=2)
    corners = torch.complex(
        torch.stack([right, left, left, right], 2), torch.stack([top, top, bottom, bottom], 2)
    )
    corners = (torch.view_as_real(corners * axis) + points[:, None, :1]).flatten(2)
    areas, reach = (right - left) * (bottom - top), spokes.square().sum(2).amax(1, keepdim=True)
    smallest = areas <= areas.amin(1, keepdim=True) + 1e-11 * reach
    return corners.where(sound[:, None, None], math.nan), smallest


def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    pairs = torch.stack([box1.double(), box2.double()]).flatten(1, 2)
    finite = pairs.isfinite().all(2).all(0)
    sound = finite & (pairs[..., 2:4] > 0).all(2).all(0)
    pairs = pairs.where(sound[:, None], 1)
    unit = pairs[..., 2:4].detach().amax((0, 2))[:, None]
    centres = (pairs[..., :2] - pairs[0, :, :2].detach()) / unit
    (w, h), angle = (pairs[..., 2:4, None] / unit[..., None]).unbind(-2), pairs[..., 4:]
    u, v = w * w.new_tensor([-0.5, 0.5, 0.5, -0.5]), h * h.new_tensor([-0.5, -0.5, 0.5, 0.5])
    corners = torch.stack(
        [u * angle.cos() - v * angle.sin(), u * angle.sin() + v * angle.cos()], -1
    )
    shared = _shared_area(*(corners + centres[:, :, None]))
    iou = shared / ((w * h).sum((0, 2)) - shared)
    return iou.where(sound, torch.where(finite, 0, math.nan)).view(box1.shape[:2])


def not_differentiable(
    gradient: Callable[[Tensor], Tensor], inputs: Tensor, size: Tensor
) -> Tensor:
    """Which rows' gradients jump, as where edges coincide or three points lie on a line.

    It steps the inputs either way, by a tiny part of ``size``, in a fixed and irregular direction.
    """
    direction = torch.arange(1, inputs.shape[-1] + 1, device=inputs.device).double().square().sin()
    step = 1e-8 * size * direction
    ahead, behind = gradient(inputs.double() + step), gradient(inputs.double() - step)
    return (ahead - behind).abs().amax(-1) > 1e-5 * (ahead.abs() + behind.abs()).amax(-1)

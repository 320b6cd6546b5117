"""The operators on polygons and sets of points."""

import torch
from torch import Tensor

from mmext.utils.devices import to_float64

from .supply import kernels, supplied

# Two rectangles share an outline of at most this many corners. MMCV lists the candidates for them
# with the rectangles' own corners first, which are as many, and then the crossings of their edges.
_CORNERS = 8


@supplied
def box_iou_quadri(
    boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool
) -> None:
    mode = ("iou", "iof")[mode_flag]
    # MMRotate's mAP leaves the scores in a ninth column, which MMCV's CPU kernel never reads.
    boxes1, boxes2 = (b[:, :8] if b.shape[1:] == (9,) else b for b in (boxes1, boxes2))
    ious.copy_(kernels().box_iou_quadri(boxes1, boxes2, mode, aligned).view_as(ious))


@supplied
def nms_quadri(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    iou_threshold: float,
    multi_label: bool,
) -> Tensor:
    if multi_label:  # mmcv.ops has appended the labels as a last column.
        return kernels().nms_quadri(dets[:, :-1], scores, iou_threshold, dets[:, -1].long())
    return kernels().nms_quadri(dets, scores, iou_threshold, None)


@supplied
def points_in_polygons_forward(points: Tensor, polygons: Tensor, output: Tensor) -> None:
    output.copy_(kernels().points_in_polygons(points, polygons))


@supplied
def min_area_polygons(pointsets: Tensor, polygons: Tensor) -> None:
    polygons.copy_(kernels().min_area_polygons(pointsets))


@supplied
def convex_iou(pointsets: Tensor, polygons: Tensor, ious: Tensor) -> None:
    ious.copy_(kernels().convex_iou(pointsets, polygons))


@supplied
def convex_giou(pointsets: Tensor, polygons: Tensor, output: Tensor) -> None:
    output[:, -1], output[:, :-1] = kernels().convex_giou(pointsets, polygons)


@supplied
def diff_iou_rotated_sort_vertices_forward(
    vertices: Tensor, mask: Tensor, num_valid: Tensor
) -> Tensor:
    """The order in which MMCV's Python visits the corners of the region that two boxes share.

    Args:
        vertices: ``[B, N, 24, 2]`` candidates, about their mean.
        mask: ``[B, N, 24]``, which of them are real.
        num_valid: ``[B, N]``, how many are.

    Returns:
        Int32 ``[B, N, 9]``: the corners by angle, the first again, and then the index of a
        crossing that is not real, which MMCV has set to zero.
    """
    points = torch.view_as_complex(to_float64(vertices.detach()).contiguous())
    mask, num_valid = mask.to(points.device), num_valid.to(points.device)
    order = points.angle().where(mask, torch.inf).argsort(dim=-1, stable=True)
    places = torch.arange(order.shape[-1], device=order.device)
    count = num_valid[..., None].long()

    # Near-identical boxes give each corner twice, and too many. Each pass drops the repeats,
    # or else the corner that is nearest to collinear with its neighbours.
    while True:
        ring, real = points.gather(-1, order), places < count
        before, after = (ring.gather(-1, (places + step) % count.clamp(min=1)) for step in (-1, 1))
        repeated = real & (ring == before) & (places > 0)
        flatness = ((ring - before).conj() * (after - ring)).imag.abs().where(real, torch.inf)
        flattest = (places == flatness.argmin(-1, keepdim=True)) & (count > _CORNERS)
        dropped = torch.where(repeated.any(-1, keepdim=True), repeated, flattest)
        if not dropped.any():
            break
        order = order.gather(-1, dropped.int().argsort(dim=-1, stable=True))
        count = count - dropped.sum(-1, keepdim=True)

    padding = _CORNERS + mask[..., _CORNERS:].int().argmin(-1, keepdim=True)
    closed = order.where(places < count, order[..., :1])
    closed = closed.where((places <= count) & (count >= 3), padding)
    return closed[..., : _CORNERS + 1].int().to(vertices.device)

"""The one compiled step of MMCV's ``diff_iou_rotated_2d``, composed of torch's operators."""

import torch
from torch import Tensor

from mmext.utils.devices import to_float64

from .supply import supplied

# Two rectangles share an outline of at most this many corners. MMCV lists the candidates for them
# with the rectangles' own corners first, which are as many, and then the crossings of their edges.
_CORNERS = 8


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

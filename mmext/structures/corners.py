"""Conversions between rotated boxes and their corner points."""

import torch
from torch import Tensor

from mmext.utils.devices import to_float64

from .angles import regularize_boxes


def boxes_to_corners(boxes: Tensor) -> Tensor:
    """Convert rotated boxes to their four corners.

    Args:
        boxes: ``[..., 5]`` as ``(cx, cy, w, h, angle)``, with the angle in radians.

    Returns:
        ``[..., 4, 2]`` corners ``(x, y)``, clockwise on screen from the one that is top left when
        the angle is 0.

    Example:
        >>> boxes_to_corners(torch.tensor([50.0, 30, 40, 10, 0])).tolist()
        [[30.0, 25.0], [70.0, 25.0], [70.0, 35.0], [30.0, 35.0]]
    """
    if boxes.shape[-1:] != (5,):
        raise ValueError(f"boxes_to_corners: boxes must be [..., 5], got {list(boxes.shape)}.")
    center, w, h, angle = boxes.split([2, 1, 1, 1], dim=-1)
    cos, sin = angle.cos(), angle.sin()
    along = torch.cat([cos, sin], dim=-1) * (w / 2)
    across = torch.cat([-sin, cos], dim=-1) * (h / 2)
    offsets = torch.stack([-along - across, along - across, along + across, across - along], dim=-2)
    return center.unsqueeze(-2) + offsets


def corners_to_boxes(corners: Tensor) -> Tensor:
    """Fit the minimum-area rectangle around each set of four points.

    Args:
        corners: ``[..., 4, 2]`` points ``(x, y)``, in any order. Points on one line give a box
            of no height.

    Returns:
        ``[..., 5]`` boxes in the ``'le90'`` convention; float32 if the points are integers.

    Example:
        >>> corners_to_boxes(torch.tensor([[30, 25], [70, 25], [70, 35], [30, 35]]))
        tensor([50., 30., 40., 10.,  0.])
    """
    if corners.shape[-2:] != (4, 2):
        raise ValueError(
            f"corners_to_boxes: corners must be [..., 4, 2], got {list(corners.shape)}."
        )
    # Float64 about the mean keeps a small box exact far from the origin.
    points = to_float64(corners)
    mean = points.mean(dim=-2, keepdim=True)
    points = points - mean

    # The best rectangle lies along an edge of the hull, and the six pairs include every such edge.
    edges = points[..., [1, 2, 3, 0, 2, 3], :] - points[..., [0, 1, 2, 3, 0, 1], :]
    angle = torch.atan2(edges[..., 1], edges[..., 0])
    cos, sin = angle.cos(), angle.sin()
    x, y = points.unsqueeze(-3).unbind(-1)
    left, right = (cos[..., None] * x + sin[..., None] * y).aminmax(dim=-1)
    top, bottom = (cos[..., None] * y - sin[..., None] * x).aminmax(dim=-1)
    u, v, w, h = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
    cx, cy = mean[..., 0] + cos * u - sin * v, mean[..., 1] + sin * u + cos * v

    fits = torch.stack([cx, cy, w, h, angle], dim=-1)
    best = fits.take_along_dim((w * h).argmin(dim=-1)[..., None, None], dim=-2).squeeze(-2)
    dtype = corners.dtype if corners.is_floating_point() else torch.float32
    return regularize_boxes(best, "le90").to(dtype).to(corners.device)

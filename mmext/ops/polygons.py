"""Operators on quadrilaterals and on the convex hulls of point sets.

A quadrilateral is ``(x1, y1, ..., x4, y4)``. Its corners may run either way, and it may be concave.
In an IoU, one whose sides cross is the convex shape with the same corners. A point set is
``(x1, y1, ..., x9, y9)``. A shape is broken if a coordinate is not finite or is beyond 1e100.

Results are float64 if an input is, and otherwise float32. They are not part of autograd's graph,
and autocast does not lower their precision.
"""

from torch import Tensor

from .specs.polygons import (
    BOX_IOU_QUADRI,
    CONVEX_GIOU,
    CONVEX_IOU,
    MIN_AREA_POLYGONS,
    POINTS_IN_POLYGONS,
)


def box_iou_quadri(
    bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False
) -> Tensor:
    """Intersection over union of quadrilaterals, in [0, 1] and within 1e-5 of the exact answer.

    One that is broken or has no area overlaps nothing. Unlike MMCV, it is right for shapes that are
    not rectangles.

    Args:
        bboxes1: ``[N, 8]``.
        bboxes2: ``[M, 8]``.
        mode: ``'iou'``, or ``'iof'`` for the intersection over the area of the first shape.
        aligned: Pair shape ``i`` with shape ``i`` only. N must equal M.

    Returns:
        ``[N, M]``, or ``[N]`` if aligned.
    """
    return BOX_IOU_QUADRI(bboxes1, bboxes2, mode, aligned)


def points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    """Which points lie inside which quadrilaterals.

    A point on the outline is outside, and a broken quadrilateral holds none. As in MMCV, one whose
    sides cross holds the points of its two triangles.

    Args:
        points: ``[N, 2]``, as ``(x, y)``.
        polygons: ``[M, 8]``.

    Returns:
        ``[N, M]``, always float32: 1 inside and 0 outside.
    """
    return POINTS_IN_POLYGONS(points, polygons)


def min_area_polygons(pointsets: Tensor) -> Tensor:
    """The rectangle of least area round each point set.

    The corners come in MMCV's order. With ``u`` along the side whose angle is in [0, pi/2), and
    ``v`` a quarter turn further, they are ``(max u, min v)``, ``(min u, min v)``,
    ``(min u, max v)`` and ``(max u, max v)``. Points on a line give a rectangle with no width, and
    a broken set gives NaN.

    Args:
        pointsets: ``[N, 18]``.

    Returns:
        ``[N, 8]``.
    """
    return MIN_AREA_POLYGONS(pointsets)


def convex_iou(pointsets: Tensor, polygons: Tensor) -> Tensor:
    """Intersection over union of each point set's convex hull with each quadrilateral.

    A shape that is broken or has no area overlaps nothing.

    Args:
        pointsets: ``[N, 18]``.
        polygons: ``[M, 8]``.

    Returns:
        ``[N, M]``, in [0, 1] and within 1e-5 of the exact answer.
    """
    return CONVEX_IOU(pointsets, polygons)


def convex_giou(pointsets: Tensor, polygons: Tensor) -> tuple[Tensor, Tensor]:
    """Generalized IoU of each point set's convex hull with its own quadrilateral.

    That is the IoU, less the part of the hull of both shapes that neither covers. It is 0 if all
    thirteen points lie on a line. A broken shape gives NaN, so that a diverging model shows.

    Args:
        pointsets: ``[N, 18]``.
        polygons: ``[N, 8]``.

    Returns:
        The values, ``[N]`` in [-1, 1], and their gradients by the points, ``[N, 18]``. Only the
        hull's corners have a gradient, and of equal points the first.
    """
    return CONVEX_GIOU(pointsets, polygons)

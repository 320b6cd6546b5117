"""Quadrilaterals, convex hulls, and the differentiable IoU of rotated boxes."""

import torch
from torch import Tensor

from ..runtime.checks import (
    bad_value,
    expect_choice,
    expect_floating,
    expect_rows,
    expect_shape,
    show,
)
from ..runtime.dispatch import define
from ..runtime.library import Entry, on_gpu
from ..runtime.tensors import cast, compute_type, dense, new_tensor

_PAIRS = Entry("polygon_pairs")
_WORKSPACE_BYTES = Entry("polygon_pairs_gpu_workspace_bytes")
_ALIGNED = Entry("box_iou_quadri_aligned")
_RECTANGLES = Entry("min_area_polygons")
_GIOU = Entry("convex_giou")
_DIFF_IOU = Entry("diff_iou_rotated")
_DIFF_IOU_BACKWARD = Entry("diff_iou_rotated_backward")
QUAD_FIELDS = "x1, y1, ..., x4, y4"


def _expect_quads(argument: str, quads: Tensor) -> int:
    return expect_rows(argument, quads, 8, QUAD_FIELDS)


def _expect_sets(pointsets: Tensor) -> int:
    return expect_rows("pointsets", pointsets, 18, "x1, y1, ..., x9, y9")


def _in_one_type(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    dtype = compute_type(first, second)
    return dense(first, dtype), dense(second, dtype)


def _all_pairs(shapes: Tensor, quads: Tensor, over_first: bool = False) -> Tensor:
    first, second = _in_one_type(shapes, quads)
    sizes = (first.shape[0], second.shape[0], first.shape[1] // 2)
    result = new_tensor(first, *sizes[:2])
    if 0 not in sizes:
        workspace = None
        if on_gpu(first):
            workspace = new_tensor(first, _WORKSPACE_BYTES(first, *sizes), dtype=torch.uint8)
        _PAIRS(first, first, second, *sizes, over_first, result, workspace)
    return result


@define(
    "box_iou_quadri(Tensor bboxes1, Tensor bboxes2, str mode='iou', bool aligned=False) -> Tensor"
)
def box_iou_quadri(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool) -> Tensor:
    rows, columns = _expect_quads("bboxes1", bboxes1), _expect_quads("bboxes2", bboxes2)
    expect_choice("mode", mode, "iou", "iof")
    if not aligned:
        return _all_pairs(bboxes1, bboxes2, mode == "iof")
    if rows != columns:
        raise bad_value("bboxes2", f"as long as bboxes1 ({rows}) when aligned", columns)
    first, second = _in_one_type(bboxes1, bboxes2)
    result = new_tensor(first, rows)
    _ALIGNED(first, rows, first, second, mode == "iof", result)
    return result


@define("points_in_polygons(Tensor points, Tensor polygons) -> Tensor")
def points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    expect_rows("points", points, 2, "x, y")
    _expect_quads("polygons", polygons)
    return cast(_all_pairs(points, polygons), torch.float32)


@define("convex_iou(Tensor pointsets, Tensor polygons) -> Tensor")
def convex_iou(pointsets: Tensor, polygons: Tensor) -> Tensor:
    _expect_sets(pointsets)
    _expect_quads("polygons", polygons)
    return _all_pairs(pointsets, polygons)


@define("min_area_polygons(Tensor pointsets) -> Tensor")
def min_area_polygons(pointsets: Tensor) -> Tensor:
    count = _expect_sets(pointsets)
    sets = dense(pointsets, compute_type(pointsets))
    corners = new_tensor(sets, count, 8)
    _RECTANGLES(sets, count, sets, corners)
    return corners


@define("convex_giou(Tensor pointsets, Tensor polygons) -> (Tensor, Tensor)")
def convex_giou(pointsets: Tensor, polygons: Tensor) -> tuple[Tensor, Tensor]:
    count, polygon_count = _expect_sets(pointsets), _expect_quads("polygons", polygons)
    if polygon_count != count:
        raise bad_value("polygons", f"as long as pointsets ({count})", polygon_count)
    sets, quads = _in_one_type(pointsets, polygons)
    values, gradients = new_tensor(sets, count), new_tensor(sets, *sets.shape)
    _GIOU(sets, count, sets, quads, values, gradients)
    return values, gradients


def _expect_box_pairs(box1: Tensor, box2: Tensor) -> tuple[int, int]:
    shape = box1.shape
    if len(shape) != 3 or shape[2] != 5:
        raise bad_value("box1", "of shape [B, N, 5] (cx, cy, w, h, angle)", shape)
    expect_floating("box1", box1)
    if box2.shape != shape:
        raise bad_value("box2", f"of the shape of box1, {show(shape)}", box2.shape)
    expect_floating("box2", box2)
    return shape[0], shape[1]


@define("diff_iou_rotated_2d(Tensor box1, Tensor box2) -> Tensor", differentiable=True)
def diff_iou(box1: Tensor, box2: Tensor) -> Tensor:
    batch, count = _expect_box_pairs(box1, box2)
    first, second = _in_one_type(box1, box2)
    result = new_tensor(first, batch, count)
    _DIFF_IOU(first, batch * count, first, second, result)
    return result


@define(
    "diff_iou_rotated_2d_backward(Tensor grad_output, Tensor box1, Tensor box2) -> (Tensor, Tensor)"
)
def diff_iou_backward(grad_output: Tensor, box1: Tensor, box2: Tensor) -> tuple[Tensor, Tensor]:
    batch, count = _expect_box_pairs(box1, box2)
    expect_shape("grad_output", grad_output, (batch, count))
    expect_floating("grad_output", grad_output)
    first, second = _in_one_type(box1, box2)
    grad1, grad2 = new_tensor(first, batch, count, 5), new_tensor(first, batch, count, 5)
    grad = dense(grad_output, first.dtype)
    _DIFF_IOU_BACKWARD(first, batch * count, grad, first, second, grad1, grad2)
    return cast(grad1, box1.dtype), cast(grad2, box2.dtype)

"""Non-maximum suppression, of horizontal boxes, rotated boxes and quadrilaterals."""

import torch
from torch import Tensor

from ..runtime.checks import bad_value, expect_floating, expect_integers, expect_rows, expect_shape
from ..runtime.dispatch import define
from ..runtime.library import Entry, on_gpu
from ..runtime.tensors import compute_type, dense, new_tensor
from .box_iou_rotated import BOX_FIELDS
from .polygons import QUAD_FIELDS

_ON_CPU = Entry("nms_cpu")
_RANK_KEYS = Entry("nms_gpu_rank_keys")
_WORKSPACE_BYTES = Entry("nms_gpu_workspace_bytes")
_ON_GPU = Entry("nms_gpu")
CORNER_FIELDS = "x1, y1, x2, y2"


@define("nms(Tensor boxes, Tensor scores, float iou_threshold, int offset=0) -> Tensor")
def horizontal(boxes: Tensor, scores: Tensor, threshold: float, offset: int) -> Tensor:
    expect_rows("boxes", boxes, 4, CORNER_FIELDS)
    return _suppress(boxes, scores, threshold, offset=offset)


@define(
    "nms_rotated(Tensor dets, Tensor scores, float iou_threshold, Tensor? labels=None, "
    "bool clockwise=True) -> Tensor"
)
def rotated(
    dets: Tensor, scores: Tensor, threshold: float, labels: Tensor | None, clockwise: bool
) -> Tensor:
    expect_rows("dets", dets, 5, BOX_FIELDS)
    return _suppress(dets, scores, threshold, labels, clockwise=clockwise)


@define(
    "nms_quadri(Tensor dets, Tensor scores, float iou_threshold, Tensor? labels=None) -> Tensor"
)
def quadrilateral(dets: Tensor, scores: Tensor, threshold: float, labels: Tensor | None) -> Tensor:
    expect_rows("dets", dets, 8, QUAD_FIELDS)
    return _suppress(dets, scores, threshold, labels)


@define(
    "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold, int offset=0) "
    "-> Tensor"
)
def batched(boxes: Tensor, scores: Tensor, idxs: Tensor, threshold: float, offset: int) -> Tensor:
    if boxes.dim() != 2 or boxes.shape[1] not in (4, 5):
        raise bad_value("boxes", "of shape [N, 4] or, if rotated, [N, 5]", boxes.shape)
    if offset != 0 and boxes.shape[1] == 5:
        raise bad_value("offset", "0 for rotated boxes", offset)
    expect_floating("boxes", boxes)
    return _suppress(boxes, scores, threshold, idxs, "idxs", offset)


def expect_scores_and_labels(count: int, scores: Tensor, name: str, labels: Tensor | None) -> None:
    expect_shape("scores", scores, (count,), ", one per box")
    expect_floating("scores", scores)
    if labels is not None:
        expect_shape(name, labels, (count,), ", one per box")
        expect_integers(name, labels, or_bool=True)


def _suppress(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    labels: Tensor | None = None,
    labels_name: str = "labels",
    offset: int = 0,
    clockwise: bool = True,
) -> Tensor:
    count, columns = boxes.shape
    expect_scores_and_labels(count, scores, labels_name, labels)
    if not threshold >= 0:
        raise bad_value("iou_threshold", "0 or more", threshold)
    if offset not in (0, 1):
        raise bad_value("offset", "0 or 1", offset)

    kept = new_tensor(boxes, count, dtype=torch.int64)
    if count == 0:
        return kept
    boxes, scores = dense(boxes, compute_type(boxes)), dense(scores, compute_type(scores))
    labels = None if labels is None else dense(labels, torch.int64)
    problem = (boxes, boxes, count, columns, labels, clockwise, offset, min(threshold, 1.0))
    wide_scores = scores.dtype is torch.float64
    if not on_gpu(boxes):
        return kept.resize_(_ON_CPU(*problem, scores, wide_scores, kept))

    keys = new_tensor(scores, count, dtype=torch.int64 if wide_scores else torch.int32)
    _RANK_KEYS(scores, scores, count, keys)
    workspace = new_tensor(boxes, _WORKSPACE_BYTES(boxes, count, columns), dtype=torch.uint8)
    kept_count = new_tensor(kept, 1)
    _ON_GPU(*problem, keys.argsort(stable=True), workspace, kept, kept_count)
    return kept[: kept_count.item()]  # The only synchronisation: for the size.

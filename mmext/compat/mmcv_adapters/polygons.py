"""The adapters of the operators on polygons and sets of points."""

from torch import Tensor

from .base import Call, Written, adapter


def _read_iou(first: Tensor, second: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> Call:
    output = ious if aligned else ious.view(len(first), len(second))
    return Call((first[:, :8], second[:, :8], ("iou", "iof")[mode_flag], aligned), [output])


@adapter("box_iou_quadri", "box_iou_quadri", _read_iou)
def _write_iou(first: Tensor, second: Tensor, mode: str, aligned: bool) -> Written:
    ious = first.new_zeros(len(first) * (1 if aligned else len(second)))
    tensors = (first.contiguous(), second.contiguous(), ious)
    return tensors, {"mode_flag": int(mode == "iof"), "aligned": aligned}


def _read_nms(
    dets: Tensor, scores: Tensor, order: Tensor, _: Tensor, threshold: float, multi_label: bool
) -> Call:
    # MMCV takes labels, and lets shapes compete whatever theirs are.
    return Call((dets[:, :8], scores, threshold, None))


@adapter("nms_quadri", "nms_quadri", _read_nms)
def _write_nms(dets: Tensor, scores: Tensor, threshold: float, labels: Tensor | None) -> Written:
    if labels is not None:
        raise ValueError("mmcv.nms_quadri: MMCV's kernel ignores labels. Pass None.")
    order = scores.argsort(descending=True)
    return (dets.contiguous(), scores, order, dets[order], threshold, False), {}


def _read_last_as_output(*tensors: Tensor) -> Call:
    return Call(tensors[:-1], tensors[-1:])


@adapter("points_in_polygons_forward", "points_in_polygons", _read_last_as_output)
@adapter("convex_iou", "convex_iou", _read_last_as_output)
def _write_pairs(first: Tensor, second: Tensor) -> Written:
    return (first, second, first.new_zeros(len(first), len(second))), {}


@adapter("min_area_polygons", "min_area_polygons", _read_last_as_output)
def _write_rectangles(pointsets: Tensor) -> Written:
    return (pointsets, pointsets.new_zeros(len(pointsets), 8)), {}


def _read_giou(pointsets: Tensor, polygons: Tensor, output: Tensor) -> Call:
    return Call((pointsets, polygons), [output[:, -1], output[:, :-1]])


@adapter("convex_giou", "convex_giou", _read_giou)
def _write_giou(pointsets: Tensor, polygons: Tensor) -> Written:
    return (pointsets, polygons, pointsets.new_zeros(len(pointsets), 19)), {}

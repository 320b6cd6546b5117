"""The adapters of filter rotation, rotated IoU, NMS and RoI pooling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .base import Call, Written, adapter


def zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape)


def _read_filter(tensor: Tensor, indices: Tensor, output: Tensor) -> Call:
    return Call((tensor, indices), [output])


@adapter("active_rotated_filter_forward", "active_rotated_filter", _read_filter)
def _write_filter(input: Tensor, indices: Tensor) -> Written:
    filters, channels, planes, *taps = input.shape
    output = input.new_zeros(filters * indices.shape[3], channels * planes, *taps)
    return (input, indices, output), {}


@adapter("active_rotated_filter_backward", "active_rotated_filter", _read_filter)
def _write_filter_backward(grad: Tensor, indices: Tensor) -> Written:
    planes, *taps, rotations = indices.shape
    shape = (len(grad) // rotations, grad.shape[1] // planes, planes, *taps)
    return (grad, indices, grad.new_zeros(shape)), {}


def _clockwise(boxes: Tensor, clockwise: bool) -> Tensor:
    return boxes * boxes.new_tensor([1, 1, 1, 1, 1 if clockwise else -1])


def _read_iou(first: Tensor, second: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> Call:
    output = ious if aligned else ious.view(len(first), len(second))
    # MMRotate's mAP leaves the scores in a sixth column.
    return Call((first[:, :5], second[:, :5], ("iou", "iof")[mode_flag], aligned, True), [output])


@adapter("box_iou_rotated", "box_iou_rotated", _read_iou)
def _write_iou(first: Tensor, second: Tensor, mode: str, aligned: bool, clockwise: bool) -> Written:
    ious = first.new_zeros(len(first) * (1 if aligned else len(second)))
    boxes = (_clockwise(first, clockwise), _clockwise(second, clockwise))
    return (*boxes, ious), {"mode_flag": int(mode == "iof"), "aligned": aligned}


def _read_nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Call:
    return Call((boxes, scores, iou_threshold, offset))


@adapter("nms", "nms", _read_nms)
def _write_nms(boxes: Tensor, scores: Tensor, threshold: float, offset: int) -> Written:
    return (boxes, scores), {"iou_threshold": threshold, "offset": offset}


def _read_nms_rotated(*args: Any) -> Call:
    dets, scores, _order, _sorted_dets, _labels, threshold, _multi_label = args
    # MMCV takes labels, and lets boxes compete whatever theirs are.
    return Call((dets[:, :5], scores, threshold, None, True))


@adapter("nms_rotated", "nms_rotated", _read_nms_rotated)
def _write_nms_rotated(
    dets: Tensor, scores: Tensor, threshold: float, labels: Tensor | None, clockwise: bool
) -> Written:
    if labels is not None:
        raise ValueError("mmcv.nms_rotated: MMCV's kernel ignores labels. Pass None.")
    dets, order = _clockwise(dets, clockwise), scores.argsort(descending=True)
    return (dets, scores, order, dets[order], order.new_empty(0).int(), threshold, False), {}


def pooled(input: Tensor, rois: Tensor, size: Sequence[int]) -> Tensor:
    return input.new_zeros(len(rois), input.shape[1], *size)


def bins(prefix: str, size: Sequence[int], scale: float, **more: Any) -> dict[str, Any]:
    return {f"{prefix}_height": size[0], f"{prefix}_width": size[1], "spatial_scale": scale, **more}


def _read_pool(
    input: Tensor, rois: Tensor, output: Tensor, argmax: Tensor, *, spatial_scale: float, **_: int
) -> Call:
    return Call((input, rois, [*output.shape[2:]], spatial_scale, "mmcv"), [output, argmax])


@adapter("roi_pool_forward", "roi_pool", _read_pool)
def _write_pool(
    input: Tensor, rois: Tensor, size: Sequence[int], scale: float, convention: str
) -> Written:
    if convention != "mmcv":
        raise ValueError(f"mmcv.roi_pool: convention must be 'mmcv', got {convention!r}")
    output = pooled(input, rois, size)
    return (input, rois, output, output.int()), bins("pooled", size, scale)


def _read_pool_backward(
    grad: Tensor, rois: Tensor, argmax: Tensor, grad_input: Tensor, **_: float
) -> Call:
    return Call((grad, rois, argmax, [*grad_input.shape], False), [grad_input])


@adapter("roi_pool_backward", "roi_pool", _read_pool_backward)
def _write_pool_backward(
    grad: Tensor, rois: Tensor, argmax: Tensor, size: Sequence[int], _: bool
) -> Written:
    # MMCV asks for the scale, and does not use it.
    return (grad, rois, argmax, grad.new_zeros(size)), bins("pooled", grad.shape[2:], 1.0)


def sampling(settings: dict[str, Any], *names: str) -> list[Any]:
    return [settings[name] for name in ("spatial_scale", "sampling_ratio", *names)]


def _read_align(
    input: Tensor, rois: Tensor, output: Tensor, ys: Tensor, xs: Tensor, **settings: Any
) -> Call:
    mode = ("max", "avg")[settings["pool_mode"]]
    args = (input, rois, [*output.shape[2:]], *sampling(settings), mode, settings["aligned"])
    return Call(args, [output, [ys, xs] if mode == "max" else ys])


@adapter("roi_align_forward", "roi_align", _read_align)
def _write_align(input: Tensor, rois: Tensor, size: Sequence[int], *settings: Any) -> Written:
    scale, ratio, mode, aligned = settings
    output = pooled(input, rois, size)
    points = (zeros(output) if mode == "max" else input.new_empty(0) for _ in "yx")
    more = {"sampling_ratio": ratio, "pool_mode": int(mode == "avg"), "aligned": aligned}
    return (input, rois, output, *points), bins("aligned", size, scale, **more)


def _read_align_backward(
    grad: Tensor, rois: Tensor, ys: Tensor, xs: Tensor, grad_input: Tensor, **settings: Any
) -> Call:
    points = torch.cat([ys, xs], 1) if settings["pool_mode"] == 0 else None
    args = (grad, rois, points, [*grad_input.shape], False, *sampling(settings, "aligned"))
    return Call(args, [grad_input])


@adapter("roi_align_backward", "roi_align", _read_align_backward)
def _write_align_backward(grad: Tensor, rois: Tensor, points: Tensor | None, *rest: Any) -> Written:
    size, _, scale, ratio, aligned = rest
    ys, xs = (grad.new_empty(0),) * 2 if points is None else points.chunk(2, 1)
    more = {"sampling_ratio": ratio, "pool_mode": int(points is None), "aligned": aligned}
    tensors = (grad, rois, ys.contiguous(), xs.contiguous(), grad.new_zeros(size))
    return tensors, bins("aligned", grad.shape[2:], scale, **more)


def _rotated(size: Sequence[int], scale: float, ratio: int, aligned: bool, clockwise: bool) -> Any:
    return bins("pooled", size, scale, sampling_ratio=ratio, aligned=aligned, clockwise=clockwise)


def _read_rotated(input: Tensor, rois: Tensor, output: Tensor, **settings: Any) -> Call:
    rest = sampling(settings, "aligned", "clockwise")
    return Call((input, rois, [*output.shape[2:]], *rest), [output])


@adapter("roi_align_rotated_forward", "roi_align_rotated", _read_rotated)
def _write_rotated(input: Tensor, rois: Tensor, size: Sequence[int], *settings: Any) -> Written:
    return (input, rois, pooled(input, rois, size)), _rotated(size, *settings)


def _read_rotated_backward(grad: Tensor, rois: Tensor, grad_input: Tensor, **settings: Any) -> Call:
    rest = sampling(settings, "aligned", "clockwise")
    return Call((grad, rois, [*grad_input.shape], False, *rest), [grad_input])


@adapter("roi_align_rotated_backward", "roi_align_rotated", _read_rotated_backward)
def _write_rotated_backward(
    grad: Tensor, rois: Tensor, size: Sequence[int], _: bool, *settings: Any
) -> Written:
    return (grad, rois, grad.new_zeros(size)), _rotated(grad.shape[2:], *settings)

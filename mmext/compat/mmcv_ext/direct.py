"""The stand-ins that call a kernel themselves, since an adapter is missing or would not do.

An adapter describes what MMCV's kernel does with a call. These check more, or do more.
"""

from typing import Any

import torch
from torch import Tensor

from ..mmcv_adapters.convolution import PLAIN, geometry
from ..mmcv_adapters.detection import sampling
from .supply import kernels, supplied, supplied_if_missing


@supplied_if_missing
def get_compiler_version() -> str:
    return f"mmext, {kernels().compiler_version()}"


@supplied_if_missing
def get_compiling_cuda_version() -> str:
    return str(torch.version.cuda) if kernels().has_cuda_kernels() else "not available"


@supplied
def box_iou_rotated(
    boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool
) -> None:
    mode = ("iou", "iof")[mode_flag]
    # MMRotate's mAP leaves the scores in a sixth column, which MMCV's CPU kernel never reads.
    boxes1, boxes2 = (b[:, :5] if b.shape[1:] == (6,) else b for b in (boxes1, boxes2))
    ious.copy_(kernels().box_iou_rotated(boxes1, boxes2, mode, aligned, True).view_as(ious))


@supplied
def box_iou_quadri(
    boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool
) -> None:
    mode = ("iou", "iof")[mode_flag]
    # MMRotate's mAP leaves the scores in a ninth column, which MMCV's CPU kernel never reads.
    boxes1, boxes2 = (b[:, :8] if b.shape[1:] == (9,) else b for b in (boxes1, boxes2))
    ious.copy_(kernels().box_iou_quadri(boxes1, boxes2, mode, aligned).view_as(ious))


@supplied
def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    labels: Tensor,
    iou_threshold: float,
    multi_label: bool,
) -> Tensor:
    if multi_label:  # mmcv.ops has appended the labels as a last column.
        return kernels().nms_rotated(dets[:, :-1], scores, iou_threshold, labels.long(), True)
    return kernels().nms_rotated(dets, scores, iou_threshold, None, True)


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
def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    *_: Tensor,
    scale: float,
    **settings: int,
) -> None:
    # The weight's gradient needs only the weight's shape and type, which its own buffer has.
    grads = kernels().deform_conv2d_backward(
        grad_output, input, offset, grad_weight, *geometry(settings, *PLAIN), [False, False, True]
    )
    grad_weight.add_(grads[2], alpha=scale)


def points_on_map(argmax_y: Tensor, argmax_x: Tensor) -> Tensor:
    """mmext's record of where each maximum was sampled, from its own or from MMCV's.

    MMCV's has a sample just above the map at its own row, which to mmext would mean no sample.
    Taking both lets ``accelerate()`` begin or end between a forward and a backward pass.
    """
    return torch.cat([argmax_y.where(argmax_y <= -1, argmax_y.clamp(min=0)), argmax_x], 1)


@supplied
def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    **settings: Any,
) -> None:
    points = points_on_map(argmax_y, argmax_x) if settings["pool_mode"] == 0 else None
    rest = (grad_input.shape, False, *sampling(settings, "aligned"))
    grad_input.copy_(kernels().roi_align_backward(grad_output, rois, points, *rest))


def _focal_settings(
    weight: Tensor, gamma: float, alpha: float
) -> tuple[float, float, Tensor | None]:
    """MMCV passes an empty tensor where there is no weight."""
    return gamma, alpha, weight if weight.numel() else None


def _logits(softmax: Tensor) -> Tensor:
    """Logits that give these probabilities. As in MMCV, an underflowed one is clamped."""
    wide = softmax.to(torch.promote_types(softmax.dtype, torch.float32))
    return wide.clamp(min=torch.finfo(wide.dtype).tiny).log()


@supplied
def softmax_focal_loss_forward(
    softmax: Tensor, target: Tensor, weight: Tensor, output: Tensor, **settings: float
) -> None:
    rest = _focal_settings(weight, **settings)
    output.copy_(kernels().softmax_focal_loss(_logits(softmax), target, *rest))


@supplied
def softmax_focal_loss_backward(
    softmax: Tensor,
    target: Tensor,
    weight: Tensor,
    scratch: Tensor,
    grad_input: Tensor,
    **settings: float,
) -> None:
    ones, rest = softmax.new_ones(len(softmax)), _focal_settings(weight, **settings)
    grad_input.copy_(kernels().softmax_focal_loss_backward(ones, _logits(softmax), target, *rest))

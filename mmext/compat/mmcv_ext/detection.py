"""Filter rotation, rotated IoU, NMS, deformable convolution and the RoI operators."""

from typing import Any

import torch
from torch import Tensor

from .supply import kernels, supplied, supplied_if_missing


@supplied_if_missing
def get_compiler_version() -> str:
    return f"mmext, {kernels().compiler_version()}"


@supplied_if_missing
def get_compiling_cuda_version() -> str:
    return str(torch.version.cuda) if kernels().has_cuda_kernels() else "not available"


@supplied
def active_rotated_filter_forward(input: Tensor, indices: Tensor, output: Tensor) -> None:
    output.copy_(kernels().active_rotated_filter(input, indices))


@supplied
def active_rotated_filter_backward(grad_out: Tensor, indices: Tensor, grad_in: Tensor) -> None:
    grad_in.copy_(kernels().active_rotated_filter_backward(grad_out, indices))


@supplied
def box_iou_rotated(
    boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool
) -> None:
    mode = ("iou", "iof")[mode_flag]
    # MMRotate's mAP leaves the scores in a sixth column, which MMCV's CPU kernel never reads.
    boxes1, boxes2 = (b[:, :5] if b.shape[1:] == (6,) else b for b in (boxes1, boxes2))
    ious.copy_(kernels().box_iou_rotated(boxes1, boxes2, mode, aligned, True).view_as(ious))


@supplied
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return kernels().nms(boxes, scores, iou_threshold, offset)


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


def geometry(settings: dict[str, int], *names: str) -> tuple[Any, ...]:
    """Stride, padding and dilation, each from two of ``names``, then the two group counts."""
    values = [settings[name] for name in names]
    return values[:2], values[2:4], values[4:], settings["group"], settings["deformable_group"]


PLAIN = ("dH", "dW", "padH", "padW", "dilationH", "dilationW")
MODULATED = ("stride_h", "stride_w", "pad_h", "pad_w", "dilation_h", "dilation_w")


@supplied
def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *_: Tensor, **settings: int
) -> None:
    output.copy_(kernels().deform_conv2d(input, offset, weight, *geometry(settings, *PLAIN)))


@supplied
def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    *_: Tensor,
    **settings: int,
) -> None:
    grads = kernels().deform_conv2d_backward(
        grad_output, input, offset, weight, *geometry(settings, *PLAIN), [True, True, False]
    )
    grad_input.copy_(grads[0])
    grad_offset.copy_(grads[1])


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


@supplied
def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    *,
    with_bias: bool,
    **settings: int,
) -> None:
    tensors = (input, offset, mask, weight, bias if with_bias else None)
    output.copy_(kernels().modulated_deform_conv2d(*tensors, *geometry(settings, *MODULATED)))


@supplied
def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    *,
    with_bias: bool,
    **settings: int,
) -> None:
    tensors = (grad_output, input, offset, mask, weight)
    grads = kernels().modulated_deform_conv2d_backward(
        *tensors, *geometry(settings, *MODULATED), [True, True, True, True, with_bias]
    )
    buffers = (grad_input, grad_offset, grad_mask, grad_weight, grad_bias)
    for buffer, grad in zip(buffers, grads, strict=True):
        buffer.copy_(grad)


def _input_of(grad_input: Tensor) -> tuple[torch.Size, bool]:
    """MMCV's buffer for the gradient tells the input's size, and is never channels-last."""
    return grad_input.shape, False


@supplied
def roi_pool_forward(
    input: Tensor, rois: Tensor, output: Tensor, argmax: Tensor, *, spatial_scale: float, **_: int
) -> None:
    values, indices = kernels().roi_pool(input, rois, output.shape[2:], spatial_scale, "mmcv")
    output.copy_(values)
    argmax.copy_(indices)


@supplied
def roi_pool_backward(
    grad_output: Tensor, rois: Tensor, argmax: Tensor, grad_input: Tensor, **_: float
) -> None:
    grad_input.copy_(kernels().roi_pool_backward(grad_output, rois, argmax, *_input_of(grad_input)))


def sampling(settings: dict[str, Any], *names: str) -> list[Any]:
    return [settings[name] for name in ("spatial_scale", "sampling_ratio", *names)]


@supplied
def roi_align_forward(
    input: Tensor, rois: Tensor, output: Tensor, argmax_y: Tensor, argmax_x: Tensor, **settings: Any
) -> None:
    mode = ("max", "avg")[settings["pool_mode"]]
    values, points = kernels().roi_align(
        input, rois, output.shape[2:], *sampling(settings), mode, settings["aligned"]
    )
    output.copy_(values)
    if mode == "max":
        argmax_y.copy_(points[:, : input.shape[1]])
        argmax_x.copy_(points[:, input.shape[1] :])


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
    rest = (*_input_of(grad_input), *sampling(settings, "aligned"))
    grad_input.copy_(kernels().roi_align_backward(grad_output, rois, points, *rest))


@supplied
def roi_align_rotated_forward(input: Tensor, rois: Tensor, output: Tensor, **settings: Any) -> None:
    rest = sampling(settings, "aligned", "clockwise")
    output.copy_(kernels().roi_align_rotated(input, rois, output.shape[2:], *rest))


@supplied
def roi_align_rotated_backward(
    grad_output: Tensor, rois: Tensor, grad_input: Tensor, **settings: Any
) -> None:
    rest = (*_input_of(grad_input), *sampling(settings, "aligned", "clockwise"))
    grad_input.copy_(kernels().roi_align_rotated_backward(grad_output, rois, *rest))

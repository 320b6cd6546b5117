"""Feature alignment, RiRoIAlign, chamfer distance, focal loss and soft NMS."""

from typing import Any

import torch
from torch import Tensor

from .supply import kernels, supplied


@supplied
def rotated_feature_align_forward(
    features: Tensor, best_rbboxes: Tensor, output: Tensor, spatial_scale: float, points: int
) -> None:
    output.copy_(kernels().rotated_feature_align(features, best_rbboxes, spatial_scale, points))


@supplied
def rotated_feature_align_backward(
    grad_output: Tensor, best_rbboxes: Tensor, grad_input: Tensor, spatial_scale: float, points: int
) -> None:
    rest = (best_rbboxes, spatial_scale, points)
    grad_input.copy_(kernels().rotated_feature_align_backward(grad_output, *rest))


def _riroi_settings(settings: dict[str, Any]) -> list[Any]:
    names = ("spatial_scale", "num_samples", "num_orientations", "clockwise")
    return [settings[name] for name in names]


@supplied
def riroi_align_rotated_forward(
    features: Tensor, rois: Tensor, output: Tensor, **settings: Any
) -> None:
    rest = (output.shape[2:], *_riroi_settings(settings))
    output.copy_(kernels().riroi_align_rotated(features, rois, *rest))


@supplied
def riroi_align_rotated_backward(
    grad_output: Tensor, rois: Tensor, grad_input: Tensor, **settings: Any
) -> None:
    rest = (grad_input.shape, False, *_riroi_settings(settings))
    grad_input.copy_(kernels().riroi_align_rotated_backward(grad_output, rois, *rest))


@supplied
def chamfer_distance_forward(xyz1: Tensor, xyz2: Tensor, *buffers: Tensor) -> None:
    for buffer, result in zip(buffers, kernels().chamfer_distance(xyz1, xyz2), strict=True):
        buffer.copy_(result)


@supplied
def chamfer_distance_backward(
    xyz1: Tensor,
    xyz2: Tensor,
    idx1: Tensor,
    idx2: Tensor,
    grad_dist1: Tensor,
    grad_dist2: Tensor,
    grad_xyz1: Tensor,
    grad_xyz2: Tensor,
) -> None:
    grads = kernels().chamfer_distance_backward(grad_dist1, grad_dist2, xyz1, xyz2, idx1, idx2)
    grad_xyz1.copy_(grads[0])
    grad_xyz2.copy_(grads[1])


def _focal_settings(
    weight: Tensor, gamma: float, alpha: float
) -> tuple[float, float, Tensor | None]:
    """MMCV passes an empty tensor where there is no weight."""
    return gamma, alpha, weight if weight.numel() else None


@supplied
def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, **settings: float
) -> None:
    output.copy_(kernels().sigmoid_focal_loss(input, target, *_focal_settings(weight, **settings)))


@supplied
def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, **settings: float
) -> None:
    ones = input.new_ones(()).expand_as(input)  # mmcv.ops multiplies by the loss's gradient.
    rest = _focal_settings(weight, **settings)
    grad_input.copy_(kernels().sigmoid_focal_loss_backward(ones, input, target, *rest))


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


@supplied
def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    settings = (iou_threshold, sigma, min_score, ("naive", "linear", "gaussian")[method], offset)
    keep, lowered = kernels().soft_nms(boxes, scores, *settings, None)
    dets[: len(keep), :4], dets[: len(keep), 4] = boxes[keep], lowered
    return keep

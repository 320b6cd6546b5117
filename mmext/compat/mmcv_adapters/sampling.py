"""Adapters: feature alignment, RiRoIAlign, attention, chamfer distance, focal loss, soft NMS."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .base import Call, Outputs, Written, adapter
from .detection import bins, pooled, zeros

_TURNING = ("spatial_scale", "num_samples", "num_orientations", "clockwise")
_METHODS = ("naive", "linear", "gaussian")


def _read_align(
    maps: Tensor, boxes: Tensor, output: Tensor, spatial_scale: float, points: int
) -> Call:
    return Call((maps, boxes, spatial_scale, points), [output])


@adapter("rotated_feature_align_forward", "rotated_feature_align", _read_align)
@adapter("rotated_feature_align_backward", "rotated_feature_align", _read_align)
def _write_align(maps: Tensor, boxes: Tensor, scale: float, points: int) -> Written:
    return (maps, boxes, zeros(maps)), {"spatial_scale": scale, "points": points}


def _turning(size: Sequence[int], scale: float, *settings: Any) -> dict[str, Any]:
    return bins("pooled", size, scale, **dict(zip(_TURNING[1:], settings, strict=True)))


def _read_riroi(features: Tensor, rois: Tensor, output: Tensor, **settings: Any) -> Call:
    return Call((features, rois, [*output.shape[2:]], *(settings[n] for n in _TURNING)), [output])


@adapter("riroi_align_rotated_forward", "riroi_align_rotated", _read_riroi)
def _write_riroi(features: Tensor, rois: Tensor, size: Sequence[int], *settings: Any) -> Written:
    return (features, rois, pooled(features, rois, size)), _turning(size, *settings)


def _read_riroi_backward(grad: Tensor, rois: Tensor, grad_input: Tensor, **settings: Any) -> Call:
    rest = (settings[name] for name in _TURNING)
    return Call((grad, rois, [*grad_input.shape], False, *rest), [grad_input])


@adapter("riroi_align_rotated_backward", "riroi_align_rotated", _read_riroi_backward)
def _write_riroi_backward(
    grad: Tensor, rois: Tensor, size: Sequence[int], _: bool, *settings: Any
) -> Written:
    return (grad, rois, grad.new_zeros(size)), _turning(grad.shape[2:], *settings)


def _read_attention(*args: Any, im2col_step: int = 0) -> Call:
    """``im2col_step``, which may come by position, only splits the batch among MMCV's launches."""
    tensors = args if isinstance(args[-1], Tensor) else args[:-1]
    return Call((*tensors[5:6], *tensors[:5]), tensors[6:] or None)


@adapter("ms_deform_attn_forward", "ms_deform_attn", _read_attention)
def _write_attention(*inputs: Tensor) -> Written:
    return inputs, {"im2col_step": max(len(inputs[0]), 1)}


@adapter("ms_deform_attn_backward", "ms_deform_attn", _read_attention)
def _write_attention_backward(grad: Tensor, *inputs: Tensor) -> Written:
    return _write_attention(*inputs, grad, *map(zeros, (inputs[0], *inputs[3:])))


@adapter("chamfer_distance_forward", "chamfer_distance", lambda *all: Call(all[:2], all[2:]))
def _write_chamfer(*sets: Tensor) -> Written:
    types = (sets[0].dtype, torch.int32)
    return (*sets, *(xyz.new_zeros(xyz.shape[:2], dtype=t) for t in types for xyz in sets)), {}


def _read_chamfer_backward(*tensors: Tensor) -> Call:
    return Call((*tensors[4:6], *tensors[:4]), tensors[6:])


@adapter("chamfer_distance_backward", "chamfer_distance", _read_chamfer_backward)
def _write_chamfer_backward(*tensors: Tensor) -> Written:
    return (*tensors[2:], *tensors[:2], *map(zeros, tensors[2:4])), {}


def _read_focal(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> Call:
    return Call((input, target, gamma, alpha, weight if weight.numel() else None), [output])


@adapter("sigmoid_focal_loss_forward", "sigmoid_focal_loss", _read_focal)
def _write_focal(
    input: Tensor, target: Tensor, gamma: float, alpha: float, weight: Tensor | None
) -> Written:
    weight = input.new_empty(0) if weight is None else weight
    return (input, target, weight, zeros(input)), {"gamma": gamma, "alpha": alpha}


def _read_focal_backward(input: Tensor, *rest: Tensor, **settings: float) -> Call:
    call = _read_focal(input, *rest, **settings)  # type: ignore[arg-type]
    # mmcv.ops multiplies by the loss's gradient afterwards.
    return Call((input.new_ones(()).expand_as(input), *call.args), call.buffers)


@adapter("sigmoid_focal_loss_backward", "sigmoid_focal_loss", _read_focal_backward)
def _write_focal_backward(grad: Tensor, *rest: Any) -> Written:
    if (grad != 1).any():
        raise ValueError("mmcv.sigmoid_focal_loss: MMCV's kernel takes no gradient. Pass ones.")
    return _write_focal(*rest)


@dataclass(kw_only=True)
class _SoftCall(Call):
    """MMCV returns the kept indices, and writes those boxes with their new scores to ``dets``."""

    dets: Tensor

    def outputs(self, result: Any) -> Outputs:
        return result, self.dets[: len(result), 4]

    def write_back(self, outputs: Outputs) -> Tensor:
        keep, scores = outputs
        self.dets[: len(keep), :4], self.dets[: len(keep), 4] = self.args[0][keep], scores
        return keep


def _read_soft(boxes: Tensor, scores: Tensor, dets: Tensor, **settings: Any) -> Call:
    numbers = (settings[name] for name in ("iou_threshold", "sigma", "min_score"))
    args = (boxes, scores, *numbers, _METHODS[settings["method"]], settings["offset"], None)
    return _SoftCall(args, dets=dets)


@adapter("softnms", "soft_nms", _read_soft)
def _write_soft(boxes: Tensor, scores: Tensor, *settings: Any) -> Written:
    threshold, sigma, min_score, method, offset, idxs = settings
    if idxs is not None:
        raise ValueError("mmcv.soft_nms: MMCV's kernel takes no idxs. Pass None.")
    numbers = {"iou_threshold": threshold, "sigma": sigma, "min_score": min_score}
    keywords = {**numbers, "method": _METHODS.index(method), "offset": offset}
    return (boxes, scores, boxes.new_zeros(len(boxes), 5)), keywords

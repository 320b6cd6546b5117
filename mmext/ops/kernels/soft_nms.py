"""Soft-NMS. Each round waits for the one before, so a GPU's boxes go to the CPU, as in MMCV."""

import math

import torch
from torch import Tensor

from ..runtime.checks import bad_value, expect_choice, expect_rows
from ..runtime.dispatch import define
from ..runtime.library import Entry
from ..runtime.tensors import cast, compute_type, dense, new_tensor
from .nms import CORNER_FIELDS, expect_scores_and_labels

_SOFT_NMS = Entry("soft_nms")
_METHODS = ("naive", "linear", "gaussian")  # In the order of Method in csrc/soft_nms/kernel.h.


@define(
    "soft_nms(Tensor boxes, Tensor scores, float iou_threshold, float sigma, float min_score, "
    "str method, int offset, Tensor? idxs) -> (Tensor, Tensor)"
)
def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    sigma: float,
    min_score: float,
    method: str,
    offset: int,
    idxs: Tensor | None,
) -> tuple[Tensor, Tensor]:
    count = expect_rows("boxes", boxes, 4, CORNER_FIELDS)
    expect_scores_and_labels(count, scores, "idxs", idxs)
    expect_choice("method", method, *_METHODS)
    if not threshold >= 0:
        raise bad_value("iou_threshold", "0 or more", threshold)
    if method == "gaussian" and not sigma > 0:
        raise bad_value("sigma", "positive", sigma)
    if math.isnan(min_score):
        raise bad_value("min_score", "a number", min_score)
    if offset not in (0, 1):
        raise bad_value("offset", "0 or 1", offset)

    corners = dense(boxes.cpu(), torch.float64)
    lowered = new_tensor(corners, count).copy_(scores.detach())
    labels = None if idxs is None else dense(idxs.cpu(), torch.int64)
    kept = new_tensor(corners, count, dtype=torch.int64)
    settings = (threshold, sigma, min_score, offset, _METHODS.index(method))
    kept.resize_(_SOFT_NMS(corners, corners, lowered, labels, count, *settings, kept, on_cpu=True))
    kept_scores = cast(lowered.index_select(0, kept), compute_type(scores))
    return kept.to(boxes.device), kept_scores.to(boxes.device)

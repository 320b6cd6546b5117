"""Calling a rotated head's ``loss_bbox``, on deltas or on boxes, and checking that it fits."""

import inspect
import math
from typing import Any

import torch
from mmdet.models.losses.utils import weight_reduce_loss
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor, nn

from mmext.structures import regularize_boxes
from mmext.utils import UserError

from ..losses.base import RotatedBoxLoss
from .losses import is_l1, loss_name
from .trial import describe, try_out


def box_loss(
    head: Any,
    deltas: Tensor,
    anchors: Tensor,
    boxes: Tensor,
    rows: Tensor,
    weights: Tensor | None,
    avg_factor: Tensor,
) -> Tensor:
    """Give a head's loss of ``[N, 5]`` deltas, whose targets are ``boxes[rows]`` if not row 0."""
    loss, decoded = head.loss_bbox, {}
    if (is_l1(loss) or isinstance(loss, RotatedBoxLoss)) and not deltas.is_cpu:
        # Unlike a product with 0, `where` lets no NaN through, in either pass.
        mask = (rows > 0).unsqueeze(1)
        predicted, wanted = _compared(head, deltas.where(mask, 0), anchors, boxes[rows])
        predicted, wanted = predicted.where(mask, 0), wanted.where(mask, 0)
        if weights is None and not is_l1(loss):
            weights = mask.squeeze(1).to(deltas.dtype)
    else:
        # Finding the positives waits for a GPU. But it spares a CPU the work on all the other
        # anchors, on which another kind of loss may also be undefined.
        found = rows.nonzero().squeeze(1)
        if len(found) == 0:
            # Zero, but tied to the box branch: DDP waits for a gradient for every parameter.
            return deltas[found].sum()
        deltas, anchors, boxes = deltas[found], anchors[found], boxes[rows[found]]
        predicted, wanted = _compared(head, deltas, anchors, boxes)
        weights = None if weights is None else weights[found]
        if takes_both_forms(loss):
            decoded = {"pred_decode": _decode(head, anchors, deltas), "targets_decode": boxes}
    if weights is None:
        return loss(predicted, wanted, avg_factor=avg_factor, **decoded)
    weights = weights.unsqueeze(1).expand_as(predicted)
    if is_l1(loss):
        errors = loss(predicted, wanted, reduction_override="none")
        return weight_reduce_loss(errors, weights, loss.reduction, avg_factor)
    return loss(predicted, wanted, weights, avg_factor=avg_factor, **decoded)


def takes_both_forms(loss: nn.Module) -> bool:
    """Whether a box loss takes the decoded boxes beside the deltas, as MMRotate's KFIoU does."""
    return "pred_decode" in inspect.signature(loss.forward).parameters


def check_box_loss(head: Any, *, weighted: bool, both_forms: bool = False) -> None:
    """Refuse a ``loss_bbox`` that is not for rotated boxes, or that would take deltas for boxes.

    Args:
        head: It has ``loss_bbox`` and ``reg_decoded_bbox``.
        weighted: Whether the head gives the loss a weight.
        both_forms: Whether it gives it ``pred_decode`` and ``targets_decode``.
    """
    if is_l1(head.loss_bbox):
        return

    def call(loss: nn.Module, device: str) -> list[float]:
        pred = [20.0, 20, 12, 6, 0.3]
        # One target, written in two ways.
        targets = [pred, [21.0, 19, 10, 4, 0.1], [21.0, 19, 4, 10, 0.1 + math.pi / 2]]
        values = []
        for target in targets:
            pair = [torch.tensor([box] * 2, device=device) for box in (pred, target)]
            weight = [torch.ones_like(pair[0])] if weighted else []
            boxes = {"pred_decode": pair[0], "targets_decode": pair[1]} if both_forms else {}
            values.append(loss(*pair, *weight, avg_factor=pair[0].new_ones(()), **boxes))
        return [value.sum().item() for value in values]

    result, name = try_out(head.loss_bbox, call), loss_name(head, "loss_bbox")
    if isinstance(result, Exception):
        raise UserError(
            f"{name} cannot compare [N, 5] rotated boxes or their deltas, as loss(pred, target, "
            f"{'weight, ' * weighted}avg_factor=...). It gave: {describe(result)}. Use a loss "
            "such as mmdet.SmoothL1Loss, mmext.ProbIoULoss or mmext.RotatedIoULoss."
        )
    exact, off, rewritten = result
    compares_boxes = abs(off - rewritten) < 0.01 * abs(off - exact)
    if compares_boxes and not (head.reg_decoded_bbox or both_forms):
        raise UserError(
            f"{name} compares boxes, and would learn nothing from deltas. Set "
            "reg_decoded_bbox=True in that head."
        )


def _compared(head: Any, deltas: Tensor, anchors: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Give the predictions and the targets in the form that ``loss_bbox`` compares."""
    if not head.reg_decoded_bbox:
        return deltas, head.bbox_coder.encode(anchors, targets)
    return _decode(head, anchors, deltas), regularize_boxes(targets, head.bbox_coder.angle_version)


def _decode(head: Any, anchors: Tensor, deltas: Tensor) -> Tensor:
    return get_box_tensor(head.bbox_coder.decode(anchors, deltas))

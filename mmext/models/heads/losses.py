"""How the heads call their losses: with which targets, and without a GPU synchronisation."""

import functools
import inspect
import math
from typing import Any, Literal, get_args

import torch
from mmdet.models.losses import CrossEntropyLoss, L1Loss, SmoothL1Loss
from torch import Tensor, nn

from mmext.utils import UserError

from .trial import describe, try_out

# Class indices, as the focal loss takes them. Or an ``[N, C]`` matrix of soft labels, with ``[N]``
# weights for the quality focal loss, and ``[N, 1]`` for the varifocal loss.
LabelForm = Literal["indices", "soft", "soft, by element"]


def is_l1(loss: nn.Module) -> bool:
    """Whether it is a sum over elements, to which equal ones add exactly 0.

    Given a ``weight``, these read it on the host. So the heads mask their inputs.
    """
    return type(loss) in (L1Loss, SmoothL1Loss)


def is_cross_entropy(loss: nn.Module) -> bool:
    """Whether it is the plain cross entropy, a weighted sum over rows."""
    return type(loss) is CrossEntropyLoss


def class_loss(
    loss: nn.Module,
    form: LabelForm,
    logits: Tensor,
    labels: Tensor,
    quality: Tensor | None,
    weights: Tensor,
    avg_factor: Tensor,
) -> Tensor:
    """Give the loss of ``[N, C]`` logits. ``quality`` is each row's soft label for its class."""
    scores = logits.sigmoid() if getattr(loss, "activated", False) else logits
    if form == "indices" or quality is None:
        return loss(scores, labels, weights, avg_factor=avg_factor)
    classes = torch.arange(logits.size(1), device=labels.device)
    soft = quality.unsqueeze(1) * (labels.unsqueeze(1) == classes)
    weights = weights if form == "soft" else weights.unsqueeze(1)
    return loss(scores, soft, weights, avg_factor=avg_factor)


def find_label_form(head: Any) -> LabelForm:
    """Find the first form of labels that a head's ``loss_cls`` takes.

    Raises:
        UserError: If it takes none.
    """
    # With one class, or as many as rows, a wrong shape would broadcast.
    classes = max(head.num_classes, 2)

    def call(form: LabelForm, loss: nn.Module, device: str) -> float:
        labels = torch.arange(classes + 1, device=device)
        ones = torch.ones(len(labels), device=device)
        logits = ones.new_zeros(len(labels), classes)
        return class_loss(loss, form, logits, labels, ones / 2, ones, ones.sum()).sum().item()

    failures = []
    for form in get_args(LabelForm):
        result = try_out(head.loss_cls, functools.partial(call, form))
        if not isinstance(result, Exception):
            return form
        failures.append(result)
    raise UserError(
        f"{_name(head, 'loss_cls')} takes neither class indices nor a matrix of soft labels, as "
        f"loss(scores, labels, weight, avg_factor=...). It gave: {describe(*failures)}. "
        "Use a loss such as mmdet.FocalLoss, mmdet.QualityFocalLoss or mmdet.VarifocalLoss."
    )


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

    result, name = try_out(head.loss_bbox, call), _name(head, "loss_bbox")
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


def _name(head: Any, part: str) -> str:
    return f"{type(head).__name__}'s {part}, {type(getattr(head, part)).__name__},"

"""How the heads call their losses: with which targets, and without a GPU synchronisation."""

import functools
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
        f"{loss_name(head, 'loss_cls')} takes neither class indices nor a matrix of soft labels, "
        f"as loss(scores, labels, weight, avg_factor=...). It gave: {describe(*failures)}. "
        "Use a loss such as mmdet.FocalLoss, mmdet.QualityFocalLoss or mmdet.VarifocalLoss."
    )


def loss_name(head: Any, part: str) -> str:
    """Name one of a head's losses, to begin a sentence."""
    return f"{type(head).__name__}'s {part}, {type(getattr(head, part)).__name__},"

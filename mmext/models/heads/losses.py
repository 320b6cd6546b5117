"""Which of MMDetection's losses the heads can call without a GPU synchronisation."""

from mmdet.models.losses import CrossEntropyLoss, L1Loss, SmoothL1Loss
from torch import nn


def is_l1(loss: nn.Module) -> bool:
    """Whether it is a sum over elements, to which equal ones add exactly 0.

    Given a ``weight``, these read it on the host. So the heads mask their inputs.
    """
    return type(loss) in (L1Loss, SmoothL1Loss)


def is_cross_entropy(loss: nn.Module) -> bool:
    """Whether it is the plain cross entropy, a weighted sum over rows."""
    return type(loss) is CrossEntropyLoss

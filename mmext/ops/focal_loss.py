"""The focal loss (Lin et al., 2017), from logits.

Both forms give float32, or float64 for float64 logits, whatever the autocast mode. Unlike MMCV's
they keep their precision on logits of any size, and run on a CPU too. A label that is too large is
an error on a CPU, and gives NaN on a GPU, where checking would need a synchronisation. Class
weights get no gradient. The mean of no rows is 0.
"""

from typing import Any

from torch import Tensor

from .runtime.gradients import refuse_tangents
from .specs.focal_loss import SIGMOID, SOFTMAX


def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """``-a * (1 - p) ** gamma * log(p)`` for each logit, with ``p`` the target's probability.

    Args:
        input: ``[N, C]`` logits.
        target: ``[N]`` integer labels. C, or a negative one, is the background, for which every
            class is a negative.
        gamma: The focusing exponent, which down-weights easy examples. It is 0 or more.
        alpha: ``a`` for the label's own logit. For the others ``a`` is ``1 - alpha``.
        weight: ``[C]``. A whole row is multiplied by its label's weight, and a background row by 1.
        reduction: ``'none'`` for ``[N, C]``, ``'sum'``, or ``'mean'``, which is the sum over N.

    Returns:
        ``[N, C]`` with ``reduction='none'``, and otherwise a scalar.

    Example:
        >>> import torch
        >>> from mmext.ops import sigmoid_focal_loss
        >>> sigmoid_focal_loss(torch.zeros(1, 2), torch.tensor([0]), reduction="none")
        tensor([[0.0433, 0.1300]])
    """
    return _loss("sigmoid_focal_loss", SIGMOID, reduction, input, target, gamma, alpha, weight)


def softmax_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """``-alpha * (1 - p) ** gamma * log(p)`` for each row, where ``p`` is the label's softmax.

    Args:
        input: ``[N, C]`` logits.
        target: ``[N]`` integer labels below C. A row with a negative one has no loss.
        gamma: The focusing exponent, which down-weights easy examples. It is 0 or more.
        alpha: A factor for all rows.
        weight: ``[C]``. A row is multiplied by its label's weight.
        reduction: ``'none'`` for ``[N]``, ``'sum'``, or ``'mean'``, which is the sum over N.

    Returns:
        ``[N]`` with ``reduction='none'``, and otherwise a scalar.
    """
    return _loss("softmax_focal_loss", SOFTMAX, reduction, input, target, gamma, alpha, weight)


def _loss(name: str, kernel: Any, reduction: str, input: Tensor, *rest: Any) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{name}: reduction must be 'none', 'sum' or 'mean', got {reduction!r}")
    refuse_tangents(name, input)
    loss = kernel(input, *rest)
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.sum() / max(loss.shape[0], 1)

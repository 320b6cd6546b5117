"""What the losses between rotated boxes share: weights as masks, and the reduction."""

from abc import ABC, abstractmethod

from mmdet.models.losses.utils import weight_reduce_loss
from mmdet.structures.bbox import BaseBoxes, get_box_tensor
from torch import Tensor, nn

from mmext.utils.arguments import Arguments

_REDUCTIONS = ("none", "mean", "sum")


class RotatedBoxLoss(nn.Module, ABC):
    """A loss between decoded boxes, which a head may give all its anchors and a weight for each."""

    def __init__(self, reduction: str, loss_weight: float) -> None:
        super().__init__()
        check = Arguments(self)
        self.reduction = check.choice("reduction", reduction, *_REDUCTIONS)
        self.loss_weight = check.number("loss_weight", loss_weight)

    def forward(
        self,
        pred: Tensor | BaseBoxes,
        target: Tensor | BaseBoxes,
        weight: Tensor | None = None,
        avg_factor: Tensor | float | None = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """Compare boxes in pairs, with no wait for a GPU.

        Args:
            pred: ``[..., 5]`` boxes, as ``(cx, cy, w, h, angle)``, and not deltas.
            target: Boxes of the same shape, in any angle convention.
            weight: ``[...]``, or ``[..., 5]`` to be averaged over the fields. It gets no gradient.
                A pair whose weight is 0 adds exactly 0 in both passes, even if it holds NaN.
            avg_factor: What ``'mean'`` divides the sum by. By default the number of pairs.
            reduction_override: Replaces ``reduction``.

        Returns:
            One number, which is 0 for no pairs, or with ``'none'`` one for each pair. It is float64
            if either set of boxes is, and otherwise float32.
        """
        check = Arguments(self)
        reduction = check.choice("reduction", reduction_override or self.reduction, *_REDUCTIONS)
        pred, target = get_box_tensor(pred), get_box_tensor(target)
        rows = pred.shape[:-1]
        if pred.shape[-1:] != (5,) or target.shape != pred.shape:
            shapes = [list(pred.shape), list(target.shape)]
            raise check.error("pred and target", "rotated boxes of one shape, [..., 5]", shapes)
        if weight is not None:
            if weight.shape not in (rows, pred.shape):
                expected = f"of shape {list(rows)} or {list(pred.shape)}"
                raise check.error("weight", expected, list(weight.shape))
            weight = weight.detach() if weight.is_floating_point() else weight.float()
            weight = (weight if weight.shape == rows else weight.mean(-1)).flatten()
        if len(rows) == 1:  # Each view would add a step to the backward pass.
            losses = self._weighted(pred, target, weight)
        else:
            losses = self._weighted(pred.reshape(-1, 5), target.reshape(-1, 5), weight).view(rows)
        if avg_factor is None and reduction == "mean" and not losses.numel():
            reduction = "sum"
        loss = weight_reduce_loss(losses, None, reduction, avg_factor)
        return loss if self.loss_weight == 1 else loss * self.loss_weight

    @abstractmethod
    def _weighted(self, pred: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
        """The ``[N]`` losses of ``[N, 5]`` boxes, times their weights."""

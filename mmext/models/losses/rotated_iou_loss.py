"""The loss on the exact IoU of rotated boxes."""

from torch import Tensor

from mmext import ops
from mmext.registry import MODELS
from mmext.utils.arguments import Arguments

from .base import RotatedBoxLoss


@MODELS.register_module()
class RotatedIoULoss(RotatedBoxLoss):
    """A loss on :func:`mmext.ops.diff_iou_rotated_2d`, with MMRotate's arguments.

    Boxes that do not overlap, or have no area, get no gradient.

    Args:
        linear: Whether to use the mode ``'linear'``, whatever ``mode`` is.
        eps: The least IoU, which keeps its logarithm finite.
        reduction: ``'mean'``, ``'sum'`` or ``'none'``.
        loss_weight: A factor for the result.
        mode: ``'log'`` for ``-log(IoU)``, ``'linear'`` for ``1 - IoU``, or ``'square'`` for
            ``1 - IoU ** 2``.
    """

    def __init__(
        self,
        linear: bool = False,
        eps: float = 1e-6,
        reduction: str = "mean",
        loss_weight: float = 1.0,
        mode: str = "log",
    ) -> None:
        super().__init__(reduction, loss_weight)
        check = Arguments(self)
        check.choice("mode", mode, "log", "linear", "square")
        self.mode = "linear" if check.boolean("linear", linear) else mode
        self.eps = check.number("eps", eps, 0, 1)

    def _weighted(self, pred: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return self._loss(self._iou(pred, target))
        # The kernel passes over boxes without area. `where` lets no NaN through, in either pass.
        counted = weight != 0
        pred, target = (boxes.where(counted[:, None], 0) for boxes in (pred, target))
        iou = self._iou(pred, target).where(counted, 1)
        return self._loss(iou) * weight.to(iou.dtype)

    def _iou(self, pred: Tensor, target: Tensor) -> Tensor:
        return ops.diff_iou_rotated_2d(pred[None], target[None]).squeeze(0).clamp(min=self.eps)

    def _loss(self, iou: Tensor) -> Tensor:
        if self.mode == "log":
            return -iou.log()
        return 1 - (iou if self.mode == "linear" else iou.square())

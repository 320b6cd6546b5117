"""The losses that take rotated boxes for Gaussians."""

from torch import Tensor

from mmext import ops
from mmext.registry import MODELS
from mmext.utils.arguments import Arguments

from .base import RotatedBoxLoss


@MODELS.register_module()
class ProbIoULoss(RotatedBoxLoss):
    """The ProbIoU loss (Llerena et al. 2021), and a term that turns near-square boxes.

    Args:
        mode: ``'l1'`` for one minus ProbIoU, which lies in [0, 1], or ``'l2'`` for the
            Bhattacharyya distance, whose gradient does not vanish for boxes that are far apart.
        angle_weight: What a square that is 45 degrees off adds to the loss. The default is about
            the IoU that it loses. A target twice as long as wide adds nothing, and 0 gives the
            paper's loss.
        reduction: ``'mean'``, ``'sum'`` or ``'none'``.
        loss_weight: A factor for the result.

    Example:
        >>> import torch
        >>> from mmext.models import ProbIoULoss
        >>> pred = torch.tensor([[2.0, 0, 12, 4, 0], [torch.nan] * 5])
        >>> target = torch.tensor([[0.0, 0, 12, 4, 0], [0, 0, 0, 0, 0]])
        >>> round(ProbIoULoss()(pred, target, torch.tensor([1.0, 0]), avg_factor=1).item(), 2)
        0.2
    """

    def __init__(
        self,
        mode: str = "l1",
        angle_weight: float = 0.3,
        reduction: str = "mean",
        loss_weight: float = 1.0,
    ) -> None:
        super().__init__(reduction, loss_weight)
        check = Arguments(self)
        self.mode = check.choice("mode", mode, "l1", "l2")
        self.angle_weight = check.number("angle_weight", angle_weight)

    def _weighted(self, pred: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
        distance = "probiou" if self.mode == "l1" else "bhattacharyya"
        return ops.gaussian_box_loss(pred, target, weight, distance, angle_weight=self.angle_weight)


@MODELS.register_module()
class GDLoss(RotatedBoxLoss):
    """The KLD and GWD losses (Yang et al. 2021), with MMRotate's arguments and values.

    Args:
        loss_type: ``'gwd'``, ``'kld'``, or the mean, the greater or the lesser of that divergence
            both ways: ``'jd'``, ``'kld_symmax'`` or ``'kld_symmin'``.
        representation: Only ``'xy_wh_r'``.
        fun: What is applied to the distance: ``'log1p'``, ``'sqrt'`` or ``'none'``.
        tau: From 1 up, that result ``d`` becomes ``1 - 1 / (tau + d)``.
        alpha: How much shape counts beside the centres' offset.
        reduction: ``'mean'``, ``'sum'`` or ``'none'``.
        loss_weight: A factor for the result.
        sqrt: Whether to take the square root of a divergence, as by default. Not for ``'gwd'``.
        normalize: Whether to divide ``'gwd'`` by the boxes' size, as by default.
        angle_weight: As in :class:`ProbIoULoss`. Without it an exact square learns no angle.
    """

    def __init__(
        self,
        loss_type: str,
        representation: str = "xy_wh_r",
        fun: str = "log1p",
        tau: float = 0.0,
        alpha: float = 1.0,
        reduction: str = "mean",
        loss_weight: float = 1.0,
        *,
        sqrt: bool | None = None,
        normalize: bool | None = None,
        angle_weight: float = 0.0,
    ) -> None:
        super().__init__(reduction, loss_weight)
        check = Arguments(self)
        types = ("gwd", "kld", "jd", "kld_symmax", "kld_symmin")
        self.loss_type = check.choice("loss_type", loss_type, *types)
        if representation != "xy_wh_r":
            raise check.error("representation", "'xy_wh_r'", representation)
        self.fun = check.choice("fun", fun, "log1p", "sqrt", "none")
        self.tau, self.alpha = check.number("tau", tau), check.number("alpha", alpha)
        if alpha == 0:
            raise check.error("alpha", "above 0", alpha)
        name, foreign = ("sqrt", sqrt) if loss_type == "gwd" else ("normalize", normalize)
        if foreign is not None:
            raise check.error(name, f"left out for the loss_type {loss_type!r}", foreign)
        self.sqrt = sqrt is None or check.boolean("sqrt", sqrt)
        self.normalize = normalize is None or check.boolean("normalize", normalize)
        self.angle_weight = check.number("angle_weight", angle_weight)

    def _weighted(self, pred: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
        rule = (self.loss_type, self.fun, self.tau, self.alpha, self.sqrt, self.normalize)
        return ops.gaussian_box_loss(pred, target, weight, *rule, self.angle_weight)

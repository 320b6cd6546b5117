"""ProbIoU, the Wasserstein distance and the Kullback-Leibler divergence, as box losses."""

from typing import Any

from torch import Tensor

from .runtime.dispatch import register_fake, register_gradient
from .runtime.gradients import refuse_tangents
from .runtime.tensors import compute_type
from .spec import Args, Outputs
from .specs.gaussian_box_loss import BACKWARD, FORWARD


def gaussian_box_loss(
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    distance: str = "probiou",
    fun: str = "none",
    tau: float = 0.0,
    alpha: float = 1.0,
    sqrt: bool = True,
    normalize: bool = True,
    angle_weight: float = 0.0,
) -> Tensor:
    """The distance between the Gaussians of paired rotated boxes, with gradients for both.

    It is computed in float64, also under autocast. Sides are clamped to 1e-7 and 1e7, so a box
    without area has a finite loss and gradient. One with a field that is not finite gives NaN, so
    that a diverging model shows.

    Args:
        pred: ``[N, 5]``, as ``(cx, cy, w, h, angle)``.
        target: ``[N, 5]``.
        weight: ``[N]`` factors, which get no gradient. A row whose weight is 0 is not read, and
            gives a loss and gradients of exactly 0.
        distance: ``'probiou'`` for one minus ProbIoU, ``'bhattacharyya'``, or a ``loss_type`` of
            MMRotate's ``GDLoss``: ``'gwd'``, ``'kld'``, and the mean, the greater and the lesser of
            the divergence both ways, ``'jd'``, ``'kld_symmax'`` and ``'kld_symmin'``.
        fun: What is applied to the distance: ``'none'``, ``'log1p'`` or ``'sqrt'``.
        tau: From 1 up, that result ``d`` becomes ``1 - 1 / (tau + d)``.
        alpha: For MMRotate's distances, how much shape counts beside the centres' offset.
        sqrt: For the divergences, whether to take their square root.
        normalize: For ``'gwd'``, whether to divide it by the geometric mean of the four sides.
        angle_weight: A square's Gaussian has no direction. This adds ``sin(2 * the angle between
            the boxes) ** 2``, with this weight for a square target and none for one that is twice
            as long as wide.

    Returns:
        ``[N]``: float64 if either set of boxes is, and otherwise float32.

    Example:
        >>> import torch
        >>> from mmext.ops import gaussian_box_loss
        >>> pred, target = torch.tensor([[[0, 0, 8, 8, 0.785]], [[0, 0, 8, 8, 0.0]]])
        >>> round(gaussian_box_loss(pred, target).item(), 2)
        0.0
        >>> round(gaussian_box_loss(pred, target, angle_weight=0.3).item(), 2)
        0.3
    """
    refuse_tangents("gaussian_box_loss", pred, target)
    return FORWARD(pred, target, weight, distance, fun, tau, alpha, sqrt, normalize, angle_weight)


def _fake(pred: Tensor, target: Tensor, *_: Any) -> Tensor:
    return pred.new_empty(pred.shape[:1], dtype=compute_type(pred, target))


def _fake_backward(grad_output: Tensor, pred: Tensor, target: Tensor, *rest: Any) -> Outputs:
    return pred.new_empty(pred.shape), target.new_empty(target.shape if rest[-1] else (0, 5))


def _save(ctx: Any, inputs: Args, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.rule = inputs[3:]


def _gradient(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    for_target = ctx.needs_input_grad[1]
    grad_pred, grad_target = BACKWARD(grad_output, *ctx.saved_tensors, *ctx.rule, for_target)
    return grad_pred, grad_target if for_target else None, *[None] * (1 + len(ctx.rule))


register_fake(FORWARD, _fake)
register_fake(BACKWARD, _fake_backward)
register_gradient(FORWARD, _gradient, _save)

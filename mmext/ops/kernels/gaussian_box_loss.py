"""The losses between rotated boxes as Gaussians."""

from typing import Any

from torch import Tensor

from ..runtime.checks import (
    expect_choice,
    expect_floating,
    expect_not_negative,
    expect_positive,
    expect_rows,
    expect_shape,
)
from ..runtime.dispatch import define
from ..runtime.library import Entry
from ..runtime.tensors import cast, compute_type, dense, new_tensor

_LOSS = Entry("gaussian_box_loss")
# In the order of csrc/gaussian_loss/kernel.h.
DISTANCES = ("probiou", "bhattacharyya", "gwd", "kld", "jd", "kld_symmax", "kld_symmin")
FUNS = ("none", "log1p", "sqrt")

_ARGUMENTS = (
    "Tensor pred, Tensor target, Tensor? weight, str distance, str fun, float tau, float alpha, "
    "bool sqrt, bool normalize, float angle_weight"
)


@define(f"gaussian_box_loss({_ARGUMENTS}) -> Tensor", differentiable=True)
def forward(*args: Any) -> Tensor:
    call = like, count, *_ = _checked_call(*args)
    loss = new_tensor(like, count)
    _LOSS(*call, loss, None, None, None)
    return loss


@define(
    f"gaussian_box_loss_backward(Tensor grad_output, {_ARGUMENTS}, bool for_target) "
    "-> (Tensor, Tensor)"
)
def backward(grad_output: Tensor, pred: Tensor, target: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Unless it is asked for, the target's gradient has no elements."""
    *shared, for_target = rest
    call = like, count, *_ = _checked_call(pred, target, *shared)
    expect_shape("grad_output", grad_output, (count,))
    expect_floating("grad_output", grad_output)
    grad, grad_pred = dense(grad_output, like.dtype), new_tensor(like, count, 5)
    grad_target = new_tensor(like, count if for_target else 0, 5)
    _LOSS(*call, None, grad, grad_pred, grad_target if for_target else None)
    return cast(grad_pred, pred.dtype), cast(grad_target, target.dtype)


def _checked_call(
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    distance: str,
    fun: str,
    tau: float,
    alpha: float,
    sqrt: bool,
    normalize: bool,
    angle_weight: float,
) -> tuple[Any, ...]:
    """The entry's arguments that both passes share."""
    count = expect_rows("pred", pred, 5, "cx, cy, w, h, angle")
    expect_shape("target", target, (count, 5), ", as pred is")
    expect_floating("target", target)
    dtype = compute_type(pred, target)
    if weight is not None:
        expect_shape("weight", weight, (count,), ", one for each row")
        expect_floating("weight", weight)
        weight = dense(weight, dtype)
    expect_choice("distance", distance, *DISTANCES)
    expect_choice("fun", fun, *FUNS)
    expect_not_negative("tau", tau)
    expect_positive("alpha", alpha)
    expect_not_negative("angle_weight", angle_weight)
    pred = dense(pred, dtype)
    rule = DISTANCES.index(distance), FUNS.index(fun), tau, alpha, sqrt, normalize, angle_weight
    return pred, count, pred, dense(target, dtype), weight, *rule

"""The focal losses."""

import functools
import math

import torch
from torch import Tensor

from ..runtime.checks import (
    INT32_MAX,
    bad_value,
    expect_floating,
    expect_integers,
    expect_not_negative,
    expect_shape,
)
from ..runtime.dispatch import define
from ..runtime.library import Entry, on_gpu
from ..runtime.tensors import cast, compute_type, dense, new_tensor

_FOCAL_LOSS = Entry("focal_loss")


def _run(
    softmax: bool,
    grad_output: Tensor | None,
    input: Tensor,
    target: Tensor,
    gamma: float,
    alpha: float,
    weight: Tensor | None,
) -> Tensor:
    """The loss, or with ``grad_output`` the gradient of the input."""
    shape = input.shape
    if len(shape) != 2 or not 0 < shape[1] <= INT32_MAX:
        raise bad_value("input", "of shape [N, C], with 1 to 2^31 - 1 classes", shape)
    expect_floating("input", input)
    rows, classes = shape
    expect_shape("target", target, (rows,), ", a label for each row")
    expect_integers("target", target)
    sum_type = compute_type(input)
    if weight is not None:
        expect_shape("weight", weight, (classes,), ", one for each class")
        expect_floating("weight", weight)
        weight = dense(weight, sum_type)
    expect_not_negative("gamma", gamma)
    if not math.isfinite(alpha):
        raise bad_value("alpha", "finite", alpha)

    logits = dense(input, input.dtype if on_gpu(input) else sum_type)
    labels = dense(target, torch.int64)
    call = (logits, softmax, rows, classes, logits, labels, weight, gamma, alpha)
    loss_shape = (rows,) if softmax else (rows, classes)
    if grad_output is None:
        loss = new_tensor(logits, *loss_shape, dtype=sum_type)
        _FOCAL_LOSS(*call, loss, None, False, None)
        return loss

    expect_shape("grad_output", grad_output, loss_shape)
    expect_floating("grad_output", grad_output)
    # The gradient of a sum is one number, expanded.
    uniform = rows > 0 and not any(grad_output.stride())
    grad = dense(grad_output.as_strided([1], [1]) if uniform else grad_output, sum_type)
    grad_input = new_tensor(logits, rows, classes)
    _FOCAL_LOSS(*call, None, grad, grad.numel() > 1, grad_input)
    return cast(grad_input, input.dtype)


_REST = "Tensor input, Tensor target, float gamma, float alpha, Tensor? weight) -> Tensor"
for _kind in ("sigmoid", "softmax"):
    _loss = functools.partial(_run, _kind == "softmax")
    define(f"{_kind}_focal_loss({_REST}", differentiable=True)(functools.partial(_loss, None))
    define(f"{_kind}_focal_loss_backward(Tensor grad_output, {_REST}")(_loss)

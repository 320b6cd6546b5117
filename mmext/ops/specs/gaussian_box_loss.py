"""The specs of the Gaussian box losses.

The reference holds a covariance as a factor L of ``L @ L.T``, whose columns are the box's half
sides. The covariances themselves would lose a thin box's width to rounding.
"""

import math
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..runtime.dispatch import operator
from ..runtime.gradients import gradients_by_autograd
from ..runtime.registry import register_spec
from ..runtime.tensors import compute_type
from ..spec import Args, Cost, Outputs, Pair, nbytes, pick
from .samples import Draw

FORWARD, BACKWARD = operator("gaussian_box_loss"), operator("gaussian_box_loss_backward")

FLOPS_PER_PAIR = 200
_CHECKED_ROWS = 1024
_LEAST, _NOISE = 1e-7, 1e-13


def _sides(boxes: Tensor) -> Tensor:
    return boxes[:, 2:4].clamp(_LEAST, 1 / _LEAST)


def _rotation(boxes: Tensor) -> Tensor:
    cos, sin = boxes[:, 4].cos(), boxes[:, 4].sin()
    return torch.stack([cos, -sin, sin, cos], 1).unflatten(1, (2, 2))


def _factor(boxes: Tensor) -> Tensor:
    return _rotation(boxes) * _sides(boxes)[:, None] / 2


def _squares(matrices: Tensor) -> Tensor:
    return matrices.square().sum((1, 2))


def _root(values: Tensor) -> Tensor:
    return values.clamp(min=_LEAST).sqrt()


def _bhattacharyya(a: Tensor, b: Tensor) -> Tensor:
    """The mean covariance is ``M @ M.T``, whose determinant is a sum of M's squared minors."""
    x, y = (torch.cat([_factor(a), _factor(b)], 2) / math.sqrt(6)).unbind(1)
    i, j = torch.triu_indices(4, 4, 1, device=a.device)
    determinant = (x[:, i] * y[:, j] - x[:, j] * y[:, i]).square().sum(1)
    dx, dy = (a[:, :2] - b[:, :2]).split(1, 1)
    mahalanobis = (x * dy - y * dx).square().sum(1) / determinant
    return mahalanobis / 8 + (144 * determinant / (_sides(a) * _sides(b)).prod(1)).log() / 2


def hellinger(a: Tensor, b: Tensor) -> Tensor:
    """One minus the ProbIoU of paired float64 boxes."""
    return _root(-(-_bhattacharyya(a, b)).expm1())


def _kld(a: Tensor, b: Tensor, alpha: float) -> Tensor:
    whiten = (2 * _rotation(a) / _sides(a)[:, None]).mT
    offset = whiten @ (a - b)[:, :2, None] / alpha
    sizes = (_sides(a) / _sides(b)).log().sum(1)
    return (_squares(offset) + _squares(whiten @ _factor(b))) / 2 + sizes - 1


def _gwd(a: Tensor, b: Tensor, alpha: float, normalize: bool) -> Tensor:
    first, second = _factor(a), _factor(b)
    areas = _root((_sides(a) * _sides(b) / 4).prod(1).square())
    singular_values = (_squares(first.mT @ second) + 2 * areas).sqrt()
    shape = _squares(first) + _squares(second) - 2 * singular_values
    distance = _root((a - b)[:, :2].square().sum(1) + alpha**2 * shape)
    return distance / (2 * areas**0.25) if normalize else distance


def _distance(a: Tensor, b: Tensor, name: str, alpha: float, sqrt: bool, normalize: bool) -> Tensor:
    if name in ("probiou", "bhattacharyya"):
        return hellinger(a, b) if name == "probiou" else _bhattacharyya(a, b)
    if name == "gwd":
        return _gwd(a, b, alpha, normalize)
    value = _kld(a, b, alpha)
    if name != "kld":
        both = torch.stack([value, _kld(b, a, alpha)])
        value = {"jd": both.mean(0), "kld_symmax": both.amax(0), "kld_symmin": both.amin(0)}[name]
    return _root(value) if sqrt else value


def _angle_term(a: Tensor, b: Tensor) -> Tensor:
    long, wide = _sides(b).square().unbind(1)
    squareness = (1 - ((long - wide) / (long + wide) / 0.6).square()).relu().square()
    turn = _rotation(a).mT @ _rotation(b)
    return squareness * (2 * turn[:, 0, 0] * turn[:, 1, 0]).square()


def _reference(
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
) -> Tensor:
    pairs = torch.cat([pred.double(), target.double()], 1)
    weight = pairs.new_ones(len(pairs)) if weight is None else weight.double()
    a, b = pairs.where(weight[:, None] != 0, 1).split(5, 1)
    loss = _distance(a, b, distance, alpha, sqrt, normalize)
    loss = loss.log1p() if fun == "log1p" else _root(loss) if fun == "sqrt" else loss
    loss = 1 - 1 / (tau + loss) if tau >= 1 else loss
    loss = loss + angle_weight * _angle_term(a, b)
    return loss * weight.where(~_is_broken(pairs, weight), math.nan)


def _is_broken(pairs: Tensor, weight: Tensor | None) -> Tensor:
    broken = ~pairs.isfinite().all(1)
    return broken if weight is None else broken & (weight != 0)


def _reference_backward(
    grad_output: Tensor, pred: Tensor, target: Tensor, weight: Tensor | None, *rest: Any
) -> Outputs:
    *rule, for_target = rest

    def forward(pairs: Tensor) -> Tensor:
        return _reference(pairs[:, :5], pairs[:, 5:], weight, *rule)

    pairs = torch.cat([pred.double(), target.double()], 1)
    (grads,) = gradients_by_autograd(forward, [pairs], grad_output, [True])
    grads = grads.where(~_is_broken(pairs, weight)[:, None], math.nan)
    return grads[:, :5], grads[: None if for_target else 0, 5:]


def _pair(got: Tensor, want: Tensor, right: Tensor | bool = False) -> Pair:
    """Where a box equals its target, both sides hold only float64's rounding round 0."""
    return Pair(got, got.where((got.double().abs() + want.abs() < _NOISE) | right, want))


def _compare(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
    return [_pair(*actual, *expected)]


def _compare_backward(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
    """Where the incoming gradient has overflowed, infinity and NaN are both right."""
    overflowed = ~args[0].isfinite()[:, None]
    pairs = zip(actual, expected, strict=True)
    return [_pair(got, want, overflowed[: len(got)] & ~got.isfinite()) for got, want in pairs]


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device)

    def pairs(count: int, weighted: bool) -> Args:
        pred, target = draw.rotated_boxes(count), draw.rotated_boxes(count)
        pred[:, :2] = target[:, :2] + draw.uniform(-9, 9, count, 2)
        weight = draw.uniform(0, 1, count) * (draw.normal(count) > -1)
        return pred, target, weight if weighted else None

    yield *pairs(5, False), "probiou", "none", 0.0, 1.0, True, True, 0.3
    yield *pairs(90, True), "kld", "log1p", 1.0, 2.0, True, True, 0.0
    yield *pairs(9, True), "bhattacharyya", "none", 0.0, 1.0, True, True, 0.0
    yield *pairs(9, False), "gwd", "sqrt", 2.0, 0.5, True, True, 1.0
    yield *pairs(9, False), "gwd", "log1p", 0.0, 1.0, True, False, 0.0
    for distance in ("jd", "kld_symmax", "kld_symmin"):
        yield *pairs(9, False), distance, "none", 0.0, 1.5, distance == "jd", True, 0.0
    yield *pairs(0, True), "probiou", "none", 0.0, 1.0, True, True, 0.0


def _samples_backward(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    for index, args in enumerate(_samples(dtype, device)):
        # A pixel moves these losses little, and float16 must hold the gradients.
        grad = 30 * Draw(compute_type(args[0]), device, seed=1).normal(len(args[0]))
        yield grad, *args, index != 2


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """Some rows, of which half have a weight if so many do."""
    weight = args[3 if args[0].dim() == 1 else 2]  # A backward call starts with a gradient.
    rows = set(pick(len(args[0]), _CHECKED_ROWS // 2, rng))
    if weight is not None:
        weighted = weight.nonzero().squeeze(1).tolist()
        rows |= {weighted[i] for i in pick(len(weighted), _CHECKED_ROWS // 2, rng)}
    chosen = sorted(rows)
    cut = tuple(arg[chosen] if isinstance(arg, Tensor) else arg for arg in args)
    return cut, tuple(output[chosen] if len(output) else output for output in outputs)


def _cost(pred: Tensor, target: Tensor, weight: Tensor | None, *_: Any) -> Cost:
    """With weights, the least is that of a call whose rows are all masked."""
    written = len(pred) * compute_type(pred, target).itemsize
    if weight is not None:
        return Cost(nbytes(weight) + written, len(pred))
    return Cost(nbytes(pred, target) + written, len(pred) * FLOPS_PER_PAIR)


def _cost_backward(grad_output: Tensor, pred: Tensor, target: Tensor, *rest: Any) -> Cost:
    forward = _cost(pred, target, *rest)
    return Cost(forward.bytes + nbytes(pred, target if rest[-1] else None), 2 * forward.flops)


register_spec(FORWARD, _reference, _cost, _samples, compare=_compare, shrink=_shrink)
register_spec(
    BACKWARD,
    _reference_backward,
    _cost_backward,
    _samples_backward,
    compare=_compare_backward,
    shrink=_shrink,
)

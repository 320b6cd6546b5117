"""The shapes, gradients, references and specs of both focal losses."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..runtime.dispatch import operator, register_fake, register_gradient
from ..runtime.gradients import gradients_by_autograd
from ..runtime.registry import register_spec
from ..runtime.tensors import compute_type
from ..spec import Args, Cost, Outputs, nbytes, pick
from .samples import Draw

_CHECKED_ELEMENTS = 50_000
_FLOPS_PER_LOGIT = 40
# It stands in for infinity where that would be multiplied by zero.
_HUGE = 1e30


def _focal(odds: Tensor, gamma: float) -> Tensor:
    """The focal term, from the log-odds of the target."""
    return -logsigmoid(odds) * (gamma * logsigmoid(-odds).clamp(min=-_HUGE)).exp()


def _row_weights(input: Tensor, target: Tensor, weight: Tensor | None, last: int) -> Tensor:
    weights = torch.ones_like(target, dtype=torch.float64)
    if weight is not None:
        classes = target.long().clamp(0, input.shape[1] - 1)
        weights = weight.double()[classes].where(classes == target, 1)
    return weights.where(target.long() <= last, torch.nan)


def _is_label(input: Tensor, target: Tensor) -> Tensor:
    return target[:, None] == torch.arange(input.shape[1], device=input.device)


def _sigmoid(
    input: Tensor, target: Tensor, gamma: float, alpha: float, weight: Tensor | None
) -> Tensor:
    input = input.double()
    own = _is_label(input, target)
    loss = _focal(input.where(own, -input), gamma)
    weights = _row_weights(input, target, weight, input.shape[1])
    return (alpha * loss).where(own, (1 - alpha) * loss) * weights[:, None]


def _softmax(
    input: Tensor, target: Tensor, gamma: float, alpha: float, weight: Tensor | None
) -> Tensor:
    input = input.double().where(target[:, None] >= 0, 0)
    own = _is_label(input, target)
    others = input.masked_fill(own, -torch.inf)
    largest = others.detach().amax(1, keepdim=True).clamp(min=-_HUGE)
    odds = input.where(own, 0).sum(1) - largest[:, 0] - (others - largest).exp().sum(1).log()
    loss = alpha * _focal(odds, gamma) * _row_weights(input, target, weight, input.shape[1] - 1)
    return loss.where(target >= 0, 0)


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """Some rows. Half are of the rarer labels, which the background would otherwise crowd out."""
    *by_row, gamma, alpha, weight = args
    input, target = by_row[-2:]
    if input.numel() <= _CHECKED_ELEMENTS:
        return args, outputs
    count = max(_CHECKED_ELEMENTS // input.shape[1] // 2, 1)
    rare = (target != target.max()).nonzero()[:, 0]
    rows = pick(len(input), count, rng) + rare[pick(len(rare), count, rng)].tolist()
    return (*(arg[rows] for arg in by_row), gamma, alpha, weight), (outputs[0][rows],)


def _register(name: str, reference: Callable[..., Tensor], loss_rank: int) -> Any:
    forward, backward = operator(name), operator(f"{name}_backward")

    def fake(input: Tensor, *_: Any) -> Tensor:
        return input.new_empty(input.shape[:loss_rank], dtype=compute_type(input))

    def save(ctx: Any, inputs: Args, output: Tensor) -> None:
        input, target, ctx.gamma, ctx.alpha, weight = inputs
        ctx.save_for_backward(input, target, weight)

    def gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, target, weight = ctx.saved_tensors
        return backward(grad, input, target, ctx.gamma, ctx.alpha, weight), None, None, None, None

    def reference_backward(grad: Tensor, input: Tensor, *rest: Any) -> Tensor:
        bounded = input.double().clamp(-_HUGE, _HUGE)
        (result,) = gradients_by_autograd(lambda x: reference(x, *rest), [bounded], grad, [True])
        broken = reference(input, *rest).isnan()
        return result.masked_fill(broken if loss_rank == 2 else broken[:, None], torch.nan)

    def samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
        draw = Draw(dtype, device)
        for rows, classes, spread, gamma, weighted in (
            (6, 3, 2, 2.0, True),
            (30, 37, 30, 1.5, False),
            (9, 1, 2, 0.0, False),
            (0, 4, 1, 2.0, True),
        ):
            # Labels run from -1, and for the sigmoid up to the background's.
            target = draw.integers(classes + loss_rank, rows) - 1
            weight = draw.uniform(0.5, 2, classes) if weighted else None
            yield draw.normal(rows, classes) * spread, target, gamma, 0.25, weight

    def samples_backward(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
        for args in samples(dtype, device):
            yield (
                Draw(compute_type(args[0]), device, seed=1).normal(*args[0].shape[:loss_rank]),
                *args,
            )

    def cost(input: Tensor, target: Tensor, *_: Any) -> Cost:
        written = input.shape[:loss_rank].numel() * compute_type(input).itemsize
        return Cost(nbytes(input, target) + written, _FLOPS_PER_LOGIT * input.numel())

    def cost_backward(grad: Tensor, input: Tensor, target: Tensor, *_: Any) -> Cost:
        return Cost(nbytes(grad, input, input, target), _FLOPS_PER_LOGIT * input.numel())

    register_fake(forward, fake)
    register_fake(backward, lambda grad, input, *_: input.new_empty(input.shape))
    register_gradient(forward, gradient, save)
    register_spec(forward, reference, cost, samples, shrink=_shrink)
    register_spec(backward, reference_backward, cost_backward, samples_backward, shrink=_shrink)
    return forward


SIGMOID = _register("sigmoid_focal_loss", _sigmoid, loss_rank=2)
SOFTMAX = _register("softmax_focal_loss", _softmax, loss_rank=1)

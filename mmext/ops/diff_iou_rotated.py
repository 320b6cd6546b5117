"""The IoU of pairs of rotated boxes, with its gradient."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .runtime.dispatch import call_backward, operator, register_fake, register_gradient
from .runtime.gradients import gradients_by_autograd, refuse_tangents
from .runtime.registry import register_spec
from .spec import Args, Cost, Outputs, Pair, by_rule, nbytes, pick
from .specs import polygon_reference as reference
from .specs.polygons import result_type
from .specs.samples import Draw

_NAME = "diff_iou_rotated_2d"
_FORWARD, _BACKWARD = operator(_NAME), operator(f"{_NAME}_backward")

# The pose and four edges' integrals; then also each of eight edges against four corners.
_FLOPS_FORWARD, _FLOPS_BACKWARD = 120, 120 + 8 * 4 * 8
_CHECKED_PAIRS = 512


def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    """Differentiable IoU of rotated boxes, in [0, 1] and within 1e-5 of the exact answer.

    Where edges coincide, the gradient is the mean of those on either side, so it is 0 for identical
    boxes. A box with no area or a negative side gives 0 and no gradient. One with a field that is
    not finite gives NaN, so that a diverging model shows. Autocast does not lower the precision.

    Args:
        box1: ``[B, N, 5]``, as ``(cx, cy, w, h, angle)``, in radians and clockwise on screen.
        box2: ``[B, N, 5]``, the box that each is paired with.

    Returns:
        ``[B, N]``: float64 if either input is, and otherwise float32.

    Example:
        >>> import torch
        >>> from mmext.ops import diff_iou_rotated_2d
        >>> box = torch.tensor([[[1.0, 0, 4, 2, 0]]], requires_grad=True)
        >>> iou = diff_iou_rotated_2d(box, torch.tensor([[[0.0, 0, 4, 2, 0]]]))
        >>> (1 - iou).sum().backward()
        >>> round(iou.item(), 2), round(box.grad[0, 0, 0].item(), 2)
        (0.6, 0.32)
    """
    refuse_tangents(_NAME, box1, box2)
    return _FORWARD(box1, box2)


def _fake(box1: Tensor, box2: Tensor) -> Tensor:
    return box1.new_empty(box1.shape[:2], dtype=result_type(box1, box2))


register_fake(_FORWARD, _fake)


def _fake_backward(grad_output: Tensor, box1: Tensor, box2: Tensor) -> Outputs:
    return box1.new_empty(box1.shape), box2.new_empty(box2.shape)


register_fake(_BACKWARD, _fake_backward)


def _save(ctx: Any, inputs: Args, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradient(ctx: Any, grad_output: Tensor) -> Outputs:
    return call_backward(_BACKWARD, grad_output, *ctx.saved_tensors)


register_gradient(_FORWARD, _gradient, _save)


def _slopes(pairs: Tensor) -> Tensor:
    """The gradient of each IoU by the ten fields of its two boxes."""

    def iou(fields: Tensor) -> Tensor:
        return reference.diff_iou_rotated_2d(*fields.split(5, -1))

    (slopes,) = gradients_by_autograd(iou, [pairs], pairs.new_ones(pairs.shape[:2]), [True])
    return slopes.where(pairs.isfinite().all(-1, keepdim=True), torch.nan)


def _side_by_side(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first.double(), second.double()], -1)


def _reference_backward(grad_output: Tensor, box1: Tensor, box2: Tensor) -> Outputs:
    return (_slopes(_side_by_side(box1, box2)) * grad_output[..., None]).split(5, -1)


def _compare_backward(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
    """Accept any finite gradient at a non-differentiable point, and inf or NaN on overflow."""
    grad_output, pairs = args[0], _side_by_side(*args[1:])
    size = pairs[..., [2, 3, 7, 8]].amin(-1, keepdim=True).repeat(1, 1, 10)
    size[..., 4::5] = 1
    kinks = reference.not_differentiable(_slopes, pairs, size)[..., None]
    overflowed = ~grad_output.isfinite()[..., None]
    return [
        Pair(got, got.where(torch.where(overflowed, ~got.isfinite(), kinks & got.isfinite()), want))
        for got, want in zip(actual, expected, strict=True)
    ]


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device)
    for batch, count in ((2, 3), (1, 70), (2, 0)):
        first, second = (draw.rotated_boxes(batch * count).view(batch, count, 5) for _ in "12")
        second[..., :2] = first[..., :2] + draw.uniform(-1, 1, batch, count, 2) * min(count, 25)
        yield first, second
    # Upright boxes with a side in common, and one box inside another.
    first = torch.tensor([[[5, 5, 4, 2, 0], [5, 5, 2, 1, 0.5]]], dtype=dtype, device=device)
    yield first, first.new_tensor([[[6, 5.5, 3, 1, 0], [5, 4, 8, 9, 1]]])


def _samples_backward(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw = Draw(dtype, device, seed=1)
    for first, second in _samples(dtype, device):
        yield draw.normal(*first.shape[:2]), first, second


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    rows = pick(args[0].shape[:2].numel(), _CHECKED_PAIRS, rng)
    args, outputs = (tuple(t.flatten(0, 1)[None, rows] for t in each) for each in (args, outputs))
    return args, outputs


def _cost(box1: Tensor, box2: Tensor) -> Cost:
    pairs = box1.shape[:2].numel()
    written = pairs * result_type(box1, box2).itemsize
    return Cost(nbytes(box1, box2) + written, pairs * _FLOPS_FORWARD)


def _cost_backward(grad_output: Tensor, box1: Tensor, box2: Tensor) -> Cost:
    return Cost(nbytes(grad_output) + 2 * nbytes(box1, box2), grad_output.numel() * _FLOPS_BACKWARD)


register_spec(
    _FORWARD,
    reference.diff_iou_rotated_2d,
    _cost,
    _samples,
    compare=by_rule("absolute"),
    shrink=_shrink,
)
register_spec(
    _BACKWARD,
    _reference_backward,
    _cost_backward,
    _samples_backward,
    compare=_compare_backward,
    shrink=_shrink,
)

"""The feature refinement of R3Det (Yang et al., 2021)."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .runtime.dispatch import operator, register_fake, register_gradient
from .runtime.gradients import gradients_by_autograd, refuse_tangents
from .runtime.layouts import empty_map, is_channels_last
from .runtime.registry import register_spec
from .spec import Args, Cost, Outputs, nbytes, pick
from .specs.roi import SLACK
from .specs.samples import Draw

_FORWARD = operator("rotated_feature_align")
_BACKWARD = operator("rotated_feature_align_backward")

_CHECKED_ELEMENTS = 20_000
_CHECKED_CHANNELS = 4


def rotated_feature_align(
    features: Tensor, best_rbboxes: Tensor, spatial_scale: float = 1 / 8, points: int = 1
) -> Tensor:
    """Add to each cell the bilinear samples at its box's centre, and optionally at its corners.

    A sample more than one cell off the map, or at a position that is not finite, is zero. A nearer
    one takes the border's value.

    Args:
        features: ``[N, C, H, W]``, contiguous or channels-last.
        best_rbboxes: ``[N, H, W, 5]``, ``[N, H * W, 5]`` or ``[N * H * W, 5]``, of any floating
            type. They get no gradient. As in MMCV, with which checkpoints were trained, a box is
            read as ``(cy, cx, w, h, angle)``: **y comes first**. The angle is in radians, clockwise
            on screen.
        spatial_scale: Cells for each unit of the boxes.
        points: 1 for the centre, or 5 for the corners too.

    Returns:
        ``[N, C, H, W]``, in the features' type and layout.
    """
    refuse_tangents("rotated_feature_align", features)
    return _FORWARD(features, best_rbboxes, spatial_scale, points)


def _fake(features: Tensor, *_: Any) -> Tensor:
    return empty_map(features, features.shape, is_channels_last(features))


def _save(ctx: Any, inputs: Args, output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.settings = inputs[2:]


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    result = _BACKWARD(grad, *ctx.saved_tensors, *ctx.settings) if ctx.needs_input_grad[0] else None
    return result, None, None, None


register_fake(_FORWARD, _fake)
register_fake(_BACKWARD, _fake)
register_gradient(_FORWARD, _gradient, _save)


def _reference(features: Tensor, boxes: Tensor, scale: float, points: int) -> Tensor:
    images, channels, height, width = features.shape
    boxes = boxes.double().reshape(images, 1, height * width, 5)
    cy, cx, w, h = (boxes[..., :4] * scale).unbind(-1)
    cos, sin = boxes[..., 4].cos(), boxes[..., 4].sin()
    corners = [(u / 2, v / 2) for u in (w, -w) for v in (h, -h)] if points == 5 else []
    places = [(cy + u * sin + v * cos, cx + u * cos - v * sin) for u, v in corners]

    result = planes = features.double().flatten(2)
    for y, x in [(cy, cx), *places]:
        on_map = (y.minimum(x) >= -1 - SLACK) & ((y - height).maximum(x - width) <= SLACK)
        y, x = y.where(on_map, 0).clamp(0, height - 1), x.where(on_map, 0).clamp(0, width - 1)
        for row, row_share in ((y // 1, 1 - y % 1), (y // 1 + 1, y % 1)):
            for column, share in ((x // 1, 1 - x % 1), (x // 1 + 1, x % 1)):
                cells = row.clamp(max=height - 1) * width + column.clamp(max=width - 1)
                values = planes.gather(2, cells.long().expand(-1, channels, -1))
                result = result + values.where(on_map, 0) * (row_share * share)
    return result.reshape(features.shape)


def _reference_backward(grad: Tensor, *rest: Any) -> Outputs:
    features = torch.zeros_like(grad)
    return gradients_by_autograd(lambda x: _reference(x, *rest), [features], grad, [True])


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    draw, boxes = Draw(dtype, device), Draw(torch.float32, device, seed=1)
    yield draw.normal(2, 2, 3, 4), boxes.rotated_boxes(24).view(2, 3, 4, 5), 0.05, 5
    for shape, layout, points in (
        ((2, 24, 5, 4), torch.channels_last, 1),
        ((1, 19, 3, 4), torch.channels_last, 5),
        ((2, 19, 9, 10), torch.contiguous_format, 1),
        ((0, 2, 3, 3), torch.contiguous_format, 1),
    ):
        fields = boxes.rotated_boxes(shape[0] * shape[2] * shape[3]) - 10
        fields[1:2, 0] = torch.nan
        yield draw.normal(*shape).contiguous(memory_format=layout), fields, 0.0625, points


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """Some channels of one image."""
    features, boxes, *settings = args
    if features.numel() <= _CHECKED_ELEMENTS:
        return args, outputs
    images, channels = features.shape[:2]
    image, chosen = rng.randrange(images), pick(channels, _CHECKED_CHANNELS, rng)
    own = boxes.reshape(images, -1, 5)[image]
    return (features[image, chosen][None], own, *settings), (outputs[0][image, chosen][None],)


def _cost(features: Tensor, boxes: Tensor, _: float, points: int) -> Cost:
    return Cost(nbytes(features, features, boxes), 8 * points * features.numel())


register_spec(_FORWARD, _reference, _cost, _samples, shrink=_shrink)
register_spec(_BACKWARD, _reference_backward, _cost, _samples, shrink=_shrink)

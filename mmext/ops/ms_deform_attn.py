"""The multi-scale deformable attention of Deformable DETR and DINO."""

from typing import Any

from torch import Tensor

from .runtime.dispatch import register_fake, register_gradient
from .runtime.gradients import refuse_tangents
from .spec import Args, Outputs
from .specs.ms_deform_attn import BACKWARD, FORWARD


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """For each query and head, a weighted sum of bilinear samples from the levels of a pyramid.

    The arguments are those of MMCV's ``MultiScaleDeformableAttnFunction``, less ``im2col_step``.
    A level is zero beyond its edges, however far, and an empty one is zero everywhere. A location
    that is NaN gives NaN. A level that overlaps the one before or lies outside ``value`` is an
    error on a CPU. On a GPU, which is never waited for, it makes the result NaN.

    Args:
        value: ``[B, keys, heads, channels]``. Each level's cells are keys, row by row.
        spatial_shapes: ``[levels, 2]`` integers: each level's height and width, up to 2^22.
        level_start_index: ``[levels]`` integers: each level's first key, in rising order.
        sampling_locations: ``[B, queries, heads, levels, points, 2]``. Each is ``(x, y)``, from
            ``(0, 0)`` at a level's top left corner to ``(1, 1)`` at its bottom right one.
        attention_weights: ``[B, queries, heads, levels, points]``.

    Returns:
        ``[B, queries, heads * channels]``, in the type of ``value``. Positions and sums are in
        float32 or better, also under autocast.

    Example:
        >>> import torch
        >>> value = torch.tensor([1.0, 3.0]).view(1, 2, 1, 1)
        >>> middle, weight = torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.ones(1, 1, 1, 1, 1)
        >>> ms_deform_attn(value, torch.tensor([[1, 2]]), torch.tensor([0]), middle, weight)
        tensor([[[2.]]])
    """
    refuse_tangents("ms_deform_attn", value, sampling_locations, attention_weights)
    return FORWARD(value, spatial_shapes, level_start_index, sampling_locations, attention_weights)


def _fake(value: Tensor, _: Tensor, __: Tensor, locations: Tensor, ___: Tensor) -> Tensor:
    return value.new_empty(*locations.shape[:2], value.shape[2] * value.shape[3])


def _fake_backward(_: Tensor, value: Tensor, *rest: Tensor) -> Outputs:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (value, *rest[2:]))


def _save(ctx: Any, inputs: Args, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradient(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    grad_value, grad_locations, grad_weights = BACKWARD(grad_output, *ctx.saved_tensors)
    return grad_value, None, None, grad_locations, grad_weights


register_fake(FORWARD, _fake)
register_fake(BACKWARD, _fake_backward)
register_gradient(FORWARD, _gradient, _save)

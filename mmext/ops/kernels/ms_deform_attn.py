"""Multi-scale deformable attention."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import bad_value, expect_floating, expect_integers, expect_shape
from ..runtime.dispatch import define
from ..runtime.library import Entry, on_gpu
from ..runtime.tensors import cast, compute_type, dense, new_tensor

_FORWARD = Entry("ms_deform_attn")
_BACKWARD = Entry("ms_deform_attn_backward")
_INPUTS = (
    "Tensor value, Tensor spatial_shapes, Tensor level_start_index, Tensor sampling_locations, "
    "Tensor attention_weights"
)


@define(f"ms_deform_attn({_INPUTS}) -> Tensor", differentiable=True)
def forward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    like, output_shape, words = _checked(value, shapes, starts, locations, weights)
    output = new_tensor(like, *output_shape)
    _FORWARD(like, *words, output)
    return cast(output, value.dtype)


@define(f"ms_deform_attn_backward(Tensor grad_output, {_INPUTS}) -> (Tensor, Tensor, Tensor)")
def backward(
    grad: Tensor, value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, ...]:
    like, output_shape, words = _checked(value, shapes, starts, locations, weights)
    expect_shape("grad_output", grad, output_shape)
    expect_floating("grad_output", grad)
    inputs = value, locations, weights
    sums = [new_tensor(like, *tensor.shape, dtype=compute_type(like)) for tensor in inputs]
    sums[0].zero_()
    in_order = torch.are_deterministic_algorithms_enabled()
    _BACKWARD(like, *words, dense(grad, like.dtype), *sums, in_order)
    return tuple(cast(total, tensor.dtype) for total, tensor in zip(sums, inputs, strict=True))


def _checked(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, tuple[int, int, int], tuple[Any, ...]]:
    """The values as the kernels take them, the output's shape, and the entries' first arguments."""
    if value.dim() != 4:
        raise bad_value("value", "of shape [B, keys, heads, channels]", value.shape)
    expect_floating("value", value)
    if shapes.dim() != 2 or shapes.shape[1] != 2:
        raise bad_value("spatial_shapes", "of shape [levels, 2] (height, width)", shapes.shape)
    expect_integers("spatial_shapes", shapes)
    (images, _, heads, channels), levels = value.shape, len(shapes)
    expect_shape("level_start_index", starts, (levels,), ", one per level")
    expect_integers("level_start_index", starts)
    size = locations.shape
    if len(size) != 6 or (size[0], size[2], size[3], size[5]) != (images, heads, levels, 2):
        expected = f"of shape [{images}, queries, {heads}, {levels}, points, 2]"
        raise bad_value("sampling_locations", expected, size)
    expect_floating("sampling_locations", locations)
    expect_shape("attention_weights", weights, size[:5], ", one per location")
    expect_floating("attention_weights", weights)

    wide = compute_type(value, locations)
    like = dense(value, value.dtype if on_gpu(value) and wide is torch.float32 else wide)
    tables = dense(shapes, torch.int64), dense(starts, torch.int64)
    sizes = (*value.shape, size[1], levels, size[4])
    words = (*sizes, like, *tables, dense(locations, wide), dense(weights, wide))
    return like, (images, size[1], heads * channels), words

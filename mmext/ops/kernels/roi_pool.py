"""RoI pooling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.checks import expect_choice, expect_int32
from ..runtime.dispatch import define
from ..runtime.library import Entry
from .roi import RoICall

FORWARD = Entry("roi_pool")
BACKWARD = Entry("roi_pool_backward")


def checked_indices(call: RoICall, argument: str, indices: Tensor) -> Tensor:
    call.expect_pooled(argument, indices, call.channels)
    expect_int32(argument, indices)
    return call.to_layout(indices, torch.int32)


@define(
    "roi_pool(Tensor input, Tensor rois, int[2] output_size, float spatial_scale, str convention) "
    "-> (Tensor, Tensor)",
    differentiable=True,
)
def forward(
    input: Tensor, rois: Tensor, bins: Sequence[int], scale: float, convention: str
) -> tuple[Tensor, Tensor]:
    call = RoICall.for_forward(5, input, rois, bins)
    expect_choice("convention", convention, "mmcv", "torchvision")
    cells = call.new_pooled(call.channels, torch.int32)
    output = call.forward([input], [scale], FORWARD, convention == "torchvision", cells)
    return output, cells


@define(
    "roi_pool_backward(Tensor grad_output, Tensor rois, Tensor indices, SymInt[] input_size, "
    "bool channels_last) -> Tensor"
)
def backward(
    grad_output: Tensor, rois: Tensor, indices: Tensor, size: Sequence[int], channels_last: bool
) -> Tensor:
    call = RoICall.for_backward(5, grad_output, rois, size, channels_last)
    rest = (checked_indices(call, "indices", indices), call.workspace())
    # The indices say where each element came from, so no scale matters.
    return call.backward(grad_output, [size], [1.0], BACKWARD, *rest, of_maximum=True)[0]

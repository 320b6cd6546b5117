"""RoI pooling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.checks import expect_choice, expect_int32, expect_positive
from ..runtime.dispatch import define
from ..runtime.library import Entry
from .roi import RoICall

_FORWARD = Entry("roi_pool")
_BACKWARD = Entry("roi_pool_backward")


@define(
    "roi_pool(Tensor input, Tensor rois, int[2] output_size, float spatial_scale, str convention) "
    "-> (Tensor, Tensor)",
    differentiable=True,
)
def forward(
    input: Tensor, rois: Tensor, bins: Sequence[int], scale: float, convention: str
) -> tuple[Tensor, Tensor]:
    call = RoICall.for_forward(5, input, rois, bins)
    expect_positive("spatial_scale", scale)
    expect_choice("convention", convention, "mmcv", "torchvision")
    cells = call.new_pooled(call.channels, torch.int32)
    output = call.forward(input, _FORWARD, scale, convention == "torchvision", cells)
    return output, call.result(cells, torch.int32)


@define(
    "roi_pool_backward(Tensor grad_output, Tensor rois, Tensor indices, SymInt[] input_size, "
    "bool channels_last) -> Tensor"
)
def backward(
    grad_output: Tensor, rois: Tensor, indices: Tensor, size: Sequence[int], channels_last: bool
) -> Tensor:
    call = RoICall.for_backward(5, grad_output, rois, size, channels_last)
    call.expect_pooled("indices", indices, call.channels)
    expect_int32("indices", indices)
    return call.backward(grad_output, _BACKWARD, call.staged(indices, torch.int32), of_maximum=True)

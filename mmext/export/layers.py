"""Layers that give the results of AlignConv and ORConv2d with torch's own operators alone."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmext.models.layers.align_conv import AlignConv
from mmext.models.layers.conversion import convert_layer
from mmext.models.layers.or_conv import ORConv2d

# In grid_sample's units even a map of one cell reads as zero beyond 2.
_FAR = 3.0


class SampledAlignConv(AlignConv):
    """``AlignConv`` as one ``grid_sample`` and a 1x1 convolution over the taps.

    The border rules agree. Both take cells off the map as zero, so that a sample fades out over
    the last cell's width.
    """

    def _convolve(
        self, conv: Any, level: Tensor, points: Tensor, taps: Tensor, stride: int
    ) -> Tensor:
        _, channels, height, width = level.shape
        y, x = points.unbind(2)
        # Without align_corners the ends are the map's outer edges, which suits a single cell too.
        x = x * (2 / (stride * width)) + (1 / width - 1)
        y = y * (2 / (stride * height)) + (1 / height - 1)
        # Runtimes turn coordinates into integers, which a wild box must not overflow.
        grid = torch.stack([x, y], dim=-1).clamp(-_FAR, _FAR)
        samples = F.grid_sample(level, grid, "bilinear", "zeros", align_corners=False)
        columns = samples.reshape(-1, channels * len(taps), height, width)
        return F.conv2d(columns, conv.weight.reshape(len(conv.weight), -1, 1, 1))


class FoldedORConv2d(nn.Module):
    """A refine head's ``ORConv2d``, with the filters at every rotation as one plain weight."""

    def __init__(self, layer: ORConv2d) -> None:
        super().__init__()
        self.weight = nn.Parameter(layer.rotate_arf().detach())
        self.bias = layer.bias
        self.settings: Any = (layer.stride, layer.padding, layer.dilation, layer.groups)

    def rotate_arf(self) -> Tensor:
        return self.weight

    def forward(self, input: Tensor, filters: Tensor) -> Tensor:
        return F.conv2d(input, filters, self.bias, *self.settings)


def use_standard_operators(head: Any) -> None:
    """Swap the two layers of an ``S2ARefineHead``, in place."""
    # Exactly these types, since a subclass may compute something else.
    if type(head.feat_refine_module) is AlignConv:
        head.feat_refine_module = convert_layer(head.feat_refine_module, SampledAlignConv)
    if type(head.or_conv) is ORConv2d:
        head.or_conv = FoldedORConv2d(head.or_conv)

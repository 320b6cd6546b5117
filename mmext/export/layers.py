"""Forms of mmext's layers and priors that give their results with torch's own operators."""

from typing import Any

import torch
from mmdet.models.task_modules import AnchorGenerator
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor, nn
from torch.nn import functional as F

from mmext.models.layers.align_conv import AlignConv
from mmext.models.layers.conversion import convert_layer
from mmext.models.layers.or_conv import ORConv2d
from mmext.models.task_modules import PriorBoxGenerator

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
        x = (x * (2 / stride) + 1) / width - 1
        y = (y * (2 / stride) + 1) / height - 1
        # Runtimes turn coordinates into integers, which a wild box must not overflow.
        grid = torch.stack([x, y], dim=-1).clamp(-_FAR, _FAR)
        samples = F.grid_sample(level, grid, "bilinear", "zeros", align_corners=False)
        columns = samples.reshape(-1, channels * len(taps), height, width)
        return F.conv2d(columns, conv.weight.reshape(len(conv.weight), -1, 1, 1))


class FoldedORConv2d(nn.Module):
    """An ``ORConv2d``, with the filters at every rotation as one plain weight."""

    def __init__(self, layer: ORConv2d) -> None:
        super().__init__()
        self.weight = nn.Parameter(layer.rotate_arf().detach())
        self.bias = layer.bias
        self.settings: Any = (layer.stride, layer.padding, layer.dilation, layer.groups)

    def rotate_arf(self) -> Tensor:
        return self.weight

    def forward(self, input: Tensor, filters: Tensor | None = None) -> Tensor:
        return F.conv2d(input, self.weight, self.bias, *self.settings)


class ShiftedPriorBoxes(PriorBoxGenerator):
    """A ``PriorBoxGenerator`` that shifts its first cell's anchors, and calls no ``prior_box``."""

    def _priors(self, featmap_size: Any, level: int, device: Any) -> tuple[Tensor, Any]:
        anchors = AnchorGenerator.single_level_grid_priors(self, featmap_size, level, device=device)
        return get_box_tensor(anchors), None


def use_standard_operators(model: nn.Module) -> None:
    """Swap every layer and prior generator that has a standard form, in place."""
    # Exactly these types, since a subclass may compute something else.
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) is AlignConv:
                setattr(parent, name, convert_layer(layer, SampledAlignConv))
            elif type(layer) is ORConv2d:
                setattr(parent, name, FoldedORConv2d(layer))
        if type(generator := getattr(parent, "prior_generator", None)) is PriorBoxGenerator:
            shifted: Any = object.__new__(ShiftedPriorBoxes)
            vars(shifted).update(vars(generator))
            parent.prior_generator = shifted

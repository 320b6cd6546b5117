"""The alignment convolution of S2ANet (Han et al. 2021)."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import BaseModule
from torch import Tensor
from torch.nn import functional as F

from mmext import ops
from mmext.registry import MODELS


@MODELS.register_module()
class AlignConv(BaseModule):
    """A convolution and ReLU whose taps, at each cell, are spread over that cell's rotated box.

    The box is cut into ``kernel_size`` by ``kernel_size`` parts, and each tap reads the centre of
    one. Cell ``(y, x)`` of a level lies at the pixel ``(y * stride, x * stride)``. The boxes get no
    gradient.

    Args:
        feat_channels: Channels of the input and of the output.
        kernel_size: An odd number.
        strides: Pixels per cell, for each level.
        deform_groups: Groups of the deformable convolution. All have the same offsets.
        share_weights: Whether all levels use one ``deform_conv``, as in MMRotate 1.x. If not, each
            has its own in ``deform_convs``, as in 0.x.
        align: If false, plain convolutions with the same weights take their place, and the boxes
            are not read. This measures what alignment is worth.

    Example:
        >>> import torch
        >>> from mmext.models import AlignConv
        >>> align = AlignConv(feat_channels=4, kernel_size=3, strides=[8])
        >>> boxes = torch.tensor([16.0, 16, 32, 16, 0.3]).repeat(1, 5 * 5, 1)
        >>> align([torch.rand(1, 4, 5, 5)], boxes)[0].shape
        torch.Size([1, 4, 5, 5])
    """

    def __init__(
        self,
        feat_channels: int,
        kernel_size: int,
        strides: Sequence[int],
        deform_groups: int = 1,
        share_weights: bool = True,
        align: bool = True,
    ) -> None:
        super().__init__()
        if kernel_size < 1 or kernel_size % 2 == 0:
            raise ValueError(f"AlignConv: kernel_size must be odd and positive, got {kernel_size}.")
        if not strides or min(strides) <= 0:
            raise ValueError(f"AlignConv: strides must be positive, one a level, got {strides}.")
        self.feat_channels = feat_channels
        self.kernel_size = kernel_size
        self.strides = list(strides)
        self.deform_groups = deform_groups
        self.share_weights = share_weights
        self.align = align
        kind: Any = ops.DeformConv2d if align else torch.nn.Conv2d
        options = {"deform_groups": deform_groups} if align else {"bias": False}
        convolution = functools.partial(
            kind, feat_channels, feat_channels, kernel_size, padding=kernel_size // 2, **options
        )
        if share_weights:
            self.deform_conv = convolution()
        else:
            self.deform_convs = torch.nn.ModuleList(convolution() for _ in strides)

    def init_weights(self) -> None:
        """Initialise the weights as the published model does."""
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=0.01)

    def forward(
        self, x: Sequence[Tensor], anchors: Tensor | Sequence[Sequence[Tensor]]
    ) -> list[Tensor]:
        """Resample each level.

        Args:
            x: ``[B, C, H, W]`` for each level.
            anchors: A box for each cell, in pixels: ``[B, N, 5]``, by level, row and column. Or,
                as in MMRotate, a list for each image with ``[H * W, 5]`` for each level.

        Returns:
            For each level, a map of the input's shape and memory layout.
        """
        if not isinstance(anchors, Tensor):
            anchors = torch.stack([torch.cat(list(levels)) for levels in anchors])
        if len(x) != len(self.strides):
            raise ValueError(f"AlignConv: got {len(x)} levels for the strides {self.strides}.")
        cells = [level.size(2) * level.size(3) for level in x]
        if anchors.shape != (x[0].size(0), sum(cells), 5):
            raise ValueError(
                f"AlignConv: anchors must be {[x[0].size(0), sum(cells), 5]}, one box a cell, "
                f"got {list(anchors.shape)}."
            )
        convs = [self.deform_conv] * len(x) if self.share_weights else self.deform_convs
        if not self.align:
            return [F.relu(conv(level)) for conv, level in zip(convs, x, strict=True)]
        boxes = anchors.detach().to(torch.promote_types(x[0].dtype, torch.float32))
        steps = torch.arange(self.kernel_size, dtype=boxes.dtype, device=boxes.device)
        steps = steps - self.kernel_size // 2
        taps = torch.cartesian_prod(steps, steps)
        points = self._tap_points(boxes, taps).split(cells, dim=-1)
        return [
            F.relu(self._convolve(conv, level, level_points, taps, stride), inplace=True)
            for conv, level, level_points, stride in zip(
                convs, x, points, self.strides, strict=True
            )
        ]

    def _tap_points(self, boxes: Tensor, taps: Tensor) -> Tensor:
        """Place ``[K, 2]`` taps in ``[B, N, 5]`` boxes: ``[B, K, 2, N]`` pixels, y before x."""
        # With the cells innermost, every step below runs on whole vectors.
        cx, cy, w, h, angle = boxes.permute(2, 0, 1).contiguous().unsqueeze(2)
        cos, sin = angle.cos(), angle.sin()
        down, right = (taps / self.kernel_size).unsqueeze(2).unbind(1)
        y = cy + right * (w * sin) + down * (h * cos)
        x = cx + right * (w * cos) - down * (h * sin)
        return torch.stack([y, x], dim=2)

    def _convolve(
        self, conv: Any, level: Tensor, points: Tensor, taps: Tensor, stride: int
    ) -> Tensor:
        """Apply a level's convolution at its ``[B, K, 2, H * W]`` points."""
        return conv(level, self._offsets(points, taps, level, stride))

    def _offsets(self, points: Tensor, taps: Tensor, level: Tensor, stride: int) -> Tensor:
        """Give the offsets, in cells, from a plain convolution's taps to ``points``."""
        height, width = level.shape[2:]
        rows = torch.arange(height, dtype=points.dtype, device=points.device)
        columns = torch.arange(width, dtype=points.dtype, device=points.device)
        plain = torch.stack(torch.meshgrid(rows, columns, indexing="ij")) + taps[..., None, None]
        offsets = (points.unflatten(-1, (height, width)) / stride - plain).flatten(1, 2)
        return offsets if self.deform_groups == 1 else offsets.repeat(1, self.deform_groups, 1, 1)

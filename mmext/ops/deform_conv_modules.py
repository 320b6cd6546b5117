"""The deformable convolutions as modules, with MMCV's arguments, parameters and initial weights."""

import math

import torch
from torch import Tensor, nn

from .deform_conv import deform_conv2d, modulated_deform_conv2d
from .runtime.layouts import Size, pairs


class _DeformableBase(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        padding: Size,
        dilation: Size,
        groups: int,
        deform_groups: int,
    ) -> None:
        super().__init__()
        for name, count, channels in (
            ("groups", groups, math.gcd(in_channels, out_channels)),
            ("deform_groups", deform_groups, in_channels),
        ):
            if count < 1 or channels % count:
                raise ValueError(
                    f"{type(self).__name__}: {name} must divide the channels "
                    f"({in_channels} in, {out_channels} out), got {count}"
                )
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride, self.padding, self.dilation = pairs(
            type(self).__name__,
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
        )
        if min(in_channels, out_channels, *self.kernel_size) < 1:
            raise ValueError(
                f"{type(self).__name__}: in_channels, out_channels and kernel_size must be "
                f"positive, got {in_channels}, {out_channels} and {kernel_size}"
            )
        self.groups, self.deform_groups = groups, deform_groups
        # MMCV's ConvModule reads these two from any convolution.
        self.transposed, self.output_padding = False, (0,)
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = nn.Parameter(torch.empty(shape))

    def _settings(self) -> tuple[Size, Size, Size, int, int]:
        return self.stride, self.padding, self.dilation, self.groups, self.deform_groups

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "deform_groups")
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}"


class DeformConv2d(_DeformableBase):
    """:func:`deform_conv2d` with its own weight. Call it with the input and the offsets.

    Args:
        in_channels: Channels of the input, C.
        out_channels: Channels of the output: the number of filters.
        kernel_size: ``(kH, kW)``, or one number for both.
        stride: As in ``conv2d``.
        padding: As in ``conv2d``.
        dilation: As in ``conv2d``.
        groups: As in ``conv2d``.
        deform_groups: The number of channel groups that have offsets of their own.
        bias: Must be False, as in MMCV.
        im2col_step: MMCV's bound on memory. Here memory is bounded whatever its value.

    Example:
        >>> import torch
        >>> from mmext.ops import DeformConv2d
        >>> conv = DeformConv2d(4, 6, 3, padding=1)
        >>> conv(torch.rand(1, 4, 8, 8), torch.randn(1, 18, 8, 8)).shape
        torch.Size([1, 6, 8, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
        im2col_step: int = 32,
    ) -> None:
        if bias:
            raise ValueError(
                f"DeformConv2d: bias must be False, got {bias!r}. ModulatedDeformConv2d has one."
            )
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, deform_groups
        )
        self.im2col_step = im2col_step
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the weight by Kaiming's uniform rule."""
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        """Convolve at the given offsets.

        Args:
            x: ``[N, in_channels, H, W]``.
            offset: ``[N, deform_groups * kH * kW * 2, outH, outW]``: ``(dy, dx)`` for each tap, in
                cells. It may have another floating type than the input.

        Returns:
            ``[N, out_channels, outH, outW]``.
        """
        return deform_conv2d(x, offset, self.weight, *self._settings())


class ModulatedDeformConv2d(_DeformableBase):
    """:func:`modulated_deform_conv2d` with its own weight and bias.

    Args:
        in_channels: Channels of the input, C.
        out_channels: Channels of the output: the number of filters.
        kernel_size: ``(kH, kW)``, or one number for both.
        stride: As in ``conv2d``.
        padding: As in ``conv2d``.
        dilation: As in ``conv2d``.
        groups: As in ``conv2d``.
        deform_groups: The number of channel groups that have offsets of their own.
        bias: Whether to learn a bias.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, deform_groups
        )
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.init_weights()

    def init_weights(self) -> None:
        """Initialise the weight uniformly within ``1 / sqrt(fan_in)``, and zero the bias."""
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        """Convolve at the given offsets.

        Args:
            x: ``[N, in_channels, H, W]``.
            offset: ``[N, deform_groups * kH * kW * 2, outH, outW]``: ``(dy, dx)`` for each tap, in
                cells. It may have another floating type than the input.
            mask: ``[N, deform_groups * kH * kW, outH, outW]`` factors, of any floating type.

        Returns:
            ``[N, out_channels, outH, outW]``.
        """
        return modulated_deform_conv2d(x, offset, mask, self.weight, self.bias, *self._settings())

"""The oriented response convolution (Oriented Response Networks, Zhou et al. 2017)."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from mmext import ops
from mmext.registry import MODELS

from .conv_axes import Padding
from .cpu.conv2d import convolve_3x3
from .padded_conv import PaddedConv2d


@MODELS.register_module()
class ORConv2d(PaddedConv2d):
    """A convolution that applies each filter at several rotations.

    With P orientations and R rotations it maps ``[B, in_channels * P, H, W]`` to
    ``[B, out_channels * R, H', W']``, and a filter's rotations are neighbouring channels. As in
    MMRotate, ``weight`` is ``[out_channels, in_channels / groups, P, k, k]``, ``bias`` has an entry
    for each output channel, and the table of rotations is the buffer ``indices``.

    Args:
        in_channels: Input features, each of P channels.
        out_channels: Filters, each of which gives R channels.
        kernel_size: 1 or 3.
        arf_config: ``(P, R)``, or one number for both. P is 1 for a plain feature map, and the R of
            the layer before for the output of another ``ORConv2d``. R is 1, 2, 4 or 8.
        stride: As in ``nn.Conv2d``.
        padding: As in `PaddedConv2d`: a number or a name, with any stride. The fill is zeros.
        dilation: As in ``nn.Conv2d``.
        groups: As in ``nn.Conv2d``.
        bias: Whether to learn a bias.
        count_channels: Whether ``in_channels`` and ``out_channels`` count channels, as in
            ``nn.Conv2d``, so that the layer can take a plain one's place as a ``conv_cfg``. They
            must then be multiples of P and of R.

    Example:
        >>> import torch
        >>> from mmext.models import ORConv2d, RotationInvariantPooling
        >>> oriented = ORConv2d(16, 4, arf_config=(1, 8), padding=1)(torch.rand(1, 16, 9, 9))
        >>> oriented.shape, RotationInvariantPooling()(oriented).shape
        (torch.Size([1, 32, 9, 9]), torch.Size([1, 4, 9, 9]))
    """

    indices: Tensor
    # Whether it takes mmext's kernels on a CPU, as a FastConv2d does.
    winograd = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int] = 3,
        arf_config: int | Sequence[int] = (1, 8),
        stride: int | tuple[int, int] = 1,
        padding: Padding = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        count_channels: bool = False,
    ) -> None:
        counts = (arf_config, arf_config) if isinstance(arf_config, int) else arf_config
        if not isinstance(counts, Sequence) or len(counts) != 2:
            raise ValueError(
                f"ORConv2d: arf_config must be (orientations, rotations), got {arf_config!r}."
            )
        channels = in_channels, out_channels
        if count_channels:
            if min(counts) < 1 or in_channels % counts[0] or out_channels % counts[1]:
                raise ValueError(
                    f"ORConv2d: in_channels and out_channels must be multiples of arf_config's "
                    f"{counts[0]} orientations and {counts[1]} rotations, got {channels}."
                )
            in_channels, out_channels = in_channels // counts[0], out_channels // counts[1]
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        # ConvModule passes these on as its own.
        self.in_channels, self.out_channels = channels
        size = self.kernel_size[0]
        if self.kernel_size[1] != size:
            raise ValueError(f"ORConv2d: kernel_size must be square, got {kernel_size}.")
        self.orientations, self.rotations = counts
        self.register_buffer(
            "indices", ops.rotation_indices(self.orientations, self.rotations, size)
        )
        self.weight = nn.Parameter(
            torch.empty(out_channels, in_channels // groups, self.orientations, size, size)
        )
        if bias:
            self.bias = nn.Parameter(torch.empty(out_channels * self.rotations))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the weights by Kaiming's normal rule, and zero the bias."""
        nn.init.normal_(self.weight, std=math.sqrt(2 / math.prod(self.weight.shape[1:])))
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def rotate_arf(self) -> Tensor:
        """Expand the active rotating filters into their rotated copies.

        Returns:
            The weight of the equivalent plain convolution, ``[O * R, I * P, k, k]``.
        """
        return ops.active_rotated_filter(self.weight, self.indices)

    def forward(self, input: Tensor, filters: Tensor | None = None) -> Tensor:
        """Convolve with each rotation of each filter.

        Args:
            input: ``[B, in_channels * P, H, W]``.
            filters: The result of :meth:`rotate_arf`, which calls on several maps can share.

        Returns:
            ``[B, out_channels * R, H', W']``.
        """
        filters = self.rotate_arf() if filters is None else filters
        if self.winograd:
            return convolve_3x3(input, filters, self.bias)
        return self._conv_forward(input, filters, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, arf_config={(self.orientations, self.rotations)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ORConv2d":
        # Module.to(memory_format=torch.channels_last) raises on a weight of five dimensions, and
        # would reorder the table. Neither is an image, so conversions see them flat.
        return super()._apply(lambda t: fn(t.flatten()).view(t.shape).detach(), recurse)


def counting_channels(conv_cfg: dict | None) -> dict | None:
    """Give a ``conv_cfg`` whose layers have the channels that they are asked for, by default."""
    if conv_cfg is not None and conv_cfg.get("type") in (ORConv2d, "ORConv2d", "mmext.ORConv2d"):
        return {"count_channels": True, **conv_cfg}
    return conv_cfg

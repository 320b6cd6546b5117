"""Convolutions that take any padding with any fill and any stride."""

from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmext.registry import MODELS
from mmext.utils.arguments import check_choice
from mmext.utils.conv_arithmetic import SIDES

from ..tracing import is_fx_child, record_as_leaf
from .conv_axes import Padding, Size, axes_of, check_padding, check_sizes, spatial_size
from .fill import FILLS, pad

_CONVOLVE: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


class _PaddedConv(nn.modules.conv._ConvNd):
    """What the three ranks share. It precedes torch's class among a layer's bases."""

    _rank: ClassVar[int]
    padding_value: float
    extra: str

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Padding = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        padding_value: float = 0.0,
        extra: str = "right",
    ) -> None:
        name = type(self).__name__
        check_choice(name, "padding_mode", padding_mode, FILLS)
        check_choice(name, "extra", extra, SIDES)
        if not isinstance(padding_value, Real):
            raise ValueError(f"{name}: padding_value must be a number, got {padding_value!r}.")
        if padding_value != 0 and padding_mode != "constant":
            raise ValueError(
                f"{name}: padding_value={padding_value} needs padding_mode='constant', "
                f"got {padding_mode!r}."
            )
        settings: dict[str, Any] = dict(
            kernel_size=check_sizes(name, "kernel_size", kernel_size, self._rank),
            stride=check_sizes(name, "stride", stride, self._rank),
            dilation=check_sizes(name, "dilation", dilation, self._rank),
            groups=groups,
            bias=bias,
        )
        super().__init__(in_channels, out_channels, device=device, dtype=dtype, **settings)
        # Set afterwards, since torch's constructor refuses the names and fills that it lacks.
        self.padding = check_padding(name, padding, self._rank)
        self.padding_mode: Any = padding_mode
        self.padding_value = float(padding_value)
        self.extra = extra

    def forward(self, input: Tensor) -> Tensor:
        """Convolve.

        Args:
            input: As for torch's layer.

        Returns:
            Likewise.
        """
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a whole branch)
            if is_fx_child(self, input):
                return record_as_leaf(self, input)
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # ConvModule calls this in place of `forward` when it folds a batch norm into the weight.
        input, padding = self._pad(input)
        convolve = _CONVOLVE[self._rank]
        return convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def _pad(self, input: Tensor) -> tuple[Tensor, Any]:
        """Give the input and the padding for torch, which adds equal zeros without a copy."""
        axes, zeros = axes_of(self), self.padding_mode == "zeros"
        if zeros and not any(isinstance(axis.padding, str) for axis in axes):
            return input, self.padding
        size = spatial_size(type(self).__name__, input, self._rank)
        margins = [axis.margins(n, self.extra) for axis, n in zip(axes, size, strict=True)]
        if zeros and all(left == right for left, right in margins):
            return input, [left for left, _ in margins]
        return pad(input, margins, self.padding_mode, self.padding_value), 0

    def extra_repr(self) -> str:
        text = super().extra_repr()
        if self.padding_mode == "constant":
            text += f", padding_value={self.padding_value}"
        return text if self.extra == "right" else f"{text}, extra={self.extra}"


@MODELS.register_module()
class PaddedConv1d(_PaddedConv, nn.Conv1d):
    """`PaddedConv2d` for ``[B, C, L]``.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        kernel_size: As in ``nn.Conv1d``.
        stride: As in ``nn.Conv1d``.
        padding: As in `PaddedConv2d`.
        dilation: As in ``nn.Conv1d``.
        groups: As in ``nn.Conv1d``.
        bias: As in ``nn.Conv1d``.
        padding_mode: As in `PaddedConv2d`.
        device: As in ``nn.Conv1d``.
        dtype: As in ``nn.Conv1d``.
        padding_value: As in `PaddedConv2d`.
        extra: As in `PaddedConv2d`.
    """

    _rank = 1


@MODELS.register_module()
class PaddedConv2d(_PaddedConv, nn.Conv2d):
    """``nn.Conv2d`` with any padding, fill and stride, and the same parameters.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        kernel_size: As in ``nn.Conv2d``.
        stride: As in ``nn.Conv2d``.
        padding: ``'valid'``, ``'same'``, ``'full'``, ``'causal'`` or the cells on each side; or one
            of these for each axis. `mmext.utils.conv_padding` gives the cells that a name adds.
        dilation: As in ``nn.Conv2d``.
        groups: As in ``nn.Conv2d``.
        bias: As in ``nn.Conv2d``.
        padding_mode: The fill: ``'zeros'``, ``'constant'``, ``'reflect'``, ``'replicate'`` or
            ``'circular'``. It may be wider than the input, and then repeats as in ``numpy.pad``.
        device: As in ``nn.Conv2d``.
        dtype: As in ``nn.Conv2d``.
        padding_value: What ``'constant'`` fills with.
        extra: Where the odd cell of ``'same'`` goes: ``'right'`` (the end of each axis) or
            ``'left'``.

    Example:
        >>> import torch
        >>> from mmext.models import PaddedConv2d
        >>> conv = PaddedConv2d(3, 8, 3, stride=2, padding="same")
        >>> conv(torch.rand(1, 3, 9, 9)).shape
        torch.Size([1, 8, 5, 5])
    """

    _rank = 2


@MODELS.register_module()
class PaddedConv3d(_PaddedConv, nn.Conv3d):
    """`PaddedConv2d` for ``[B, C, D, H, W]``.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        kernel_size: As in ``nn.Conv3d``.
        stride: As in ``nn.Conv3d``.
        padding: As in `PaddedConv2d`.
        dilation: As in ``nn.Conv3d``.
        groups: As in ``nn.Conv3d``.
        bias: As in ``nn.Conv3d``.
        padding_mode: As in `PaddedConv2d`.
        device: As in ``nn.Conv3d``.
        dtype: As in ``nn.Conv3d``.
        padding_value: As in `PaddedConv2d`.
        extra: As in `PaddedConv2d`.
    """

    _rank = 3

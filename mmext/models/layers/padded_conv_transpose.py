"""The adjoints of the padded convolutions."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmext.registry import MODELS
from mmext.utils.arguments import check_choice
from mmext.utils.conv_arithmetic import SIDES

from .conv_axes import Padding, Size, axes_of, check_padding, check_sizes, spatial_size
from .fill import pad

_TRANSPOSE: dict[int, Callable[..., Tensor]] = {
    1: F.conv_transpose1d,
    2: F.conv_transpose2d,
    3: F.conv_transpose3d,
}


class _PaddedConvTranspose(nn.modules.conv._ConvNd):
    """What the three ranks share. It precedes torch's class among a layer's bases."""

    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Padding = 0,
        output_padding: Size | None = None,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        extra: str = "right",
    ) -> None:
        name = type(self).__name__
        check_choice(name, "extra", extra, SIDES)
        if padding_mode != "zeros":
            raise ValueError(
                f"{name}: padding_mode must be 'zeros', since a transposed convolution cuts its "
                f"result and fills nothing, got {padding_mode!r}."
            )
        settings: dict[str, Any] = dict(
            kernel_size=check_sizes(name, "kernel_size", kernel_size, self._rank),
            stride=check_sizes(name, "stride", stride, self._rank),
            dilation=check_sizes(name, "dilation", dilation, self._rank),
            groups=groups,
            bias=bias,
        )
        super().__init__(in_channels, out_channels, device=device, dtype=dtype, **settings)
        # Set afterwards, since torch's constructor takes only numbers.
        self.padding = check_padding(name, padding, self._rank)
        self.output_padding: tuple[Any, ...] = (None,) * self._rank
        if output_padding is not None:
            self.output_padding = check_sizes(name, "output_padding", output_padding, self._rank, 0)
            if any(n >= step for n, step in zip(self.output_padding, self.stride, strict=True)):
                raise ValueError(
                    f"{name}: output_padding must be below the stride {self.stride}, "
                    f"got {output_padding!r}."
                )
        self.extra = extra

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """Apply the transposed convolution.

        Args:
            input: ``[B, in_channels, *size]``, with or without the batch axis.
            output_size: The result's lengths, or a whole shape that ends in them. They must be
                lengths that the convolution maps to the input's. It overrides ``output_padding``.

        Returns:
            ``[B, out_channels, *lengths]``, without B if the input has none.
        """
        size = spatial_size(type(self).__name__, input, self._rank)
        if output_size is None:
            lengths = self._default_size(size)
        else:
            lengths = self._requested_size(size, output_size, input.dim())
        cuts, extensions, margins = [], [], []
        for axis, windows, length in zip(axes_of(self), size, lengths, strict=True):
            left = axis.margins(length, self.extra)[0]
            # Negative where the result ends in cells that no window covers. Those hold the bias.
            right = axis.covered(windows) - left - length
            # torch cuts both ends alike and can then extend the right one by less than a stride.
            # Only what that leaves over costs a copy.
            cut = min(left, right + axis.stride - 1)
            cuts.append(cut)
            extensions.append(max(cut - right, 0))
            margins.append((cut - left, min(cut - right, 0)))
        output = _TRANSPOSE[self._rank](
            input, self.weight, self.bias, self.stride, cuts, extensions, self.groups, self.dilation
        )
        return pad(output, margins)

    def _default_size(self, size: Sequence[int]) -> Sequence[int]:
        settings = zip(axes_of(self), size, self.output_padding, strict=True)
        lengths = [axis.transposed_length(n, more) for axis, n, more in settings]
        if min(lengths) < 1:
            raise ValueError(
                f"{type(self).__name__}: input must be large enough that padding={self.padding} "
                f"leaves a result, got the size {list(size)}."
            )
        return lengths

    def _requested_size(
        self, size: Sequence[int], output_size: Sequence[int], dims: int
    ) -> Sequence[int]:
        name = type(self).__name__
        if not isinstance(output_size, Sequence) or len(output_size) not in (self._rank, dims):
            raise ValueError(
                f"{name}: output_size must have {self._rank} or {dims} entries, "
                f"got {output_size!r}."
            )
        lengths = check_sizes(name, "output_size", output_size[-self._rank :], self._rank)
        allowed = [axis.input_lengths(n) for axis, n in zip(axes_of(self), size, strict=True)]
        if not all(r.start <= n < r.stop for n, r in zip(lengths, allowed, strict=True)):
            raise ValueError(
                f"{name}: for an input of size {list(size)}, output_size must be among "
                f"{[list(r) for r in allowed]}, axis by axis, got {list(lengths)}."
            )
        return lengths

    def extra_repr(self) -> str:
        text = super().extra_repr()
        return text if self.extra == "right" else f"{text}, extra={self.extra}"


@MODELS.register_module()
class PaddedConvTranspose1d(_PaddedConvTranspose, nn.ConvTranspose1d):
    """`PaddedConvTranspose2d` for ``[B, C, L]``.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        kernel_size: As in ``nn.ConvTranspose1d``.
        stride: As in ``nn.ConvTranspose1d``.
        padding: As in `PaddedConvTranspose2d`.
        output_padding: As in `PaddedConvTranspose2d`.
        groups: As in ``nn.ConvTranspose1d``.
        bias: As in ``nn.ConvTranspose1d``.
        dilation: As in ``nn.ConvTranspose1d``.
        padding_mode: As in `PaddedConvTranspose2d`.
        device: As in ``nn.ConvTranspose1d``.
        dtype: As in ``nn.ConvTranspose1d``.
        extra: As in `PaddedConvTranspose2d`.
    """

    _rank = 1


@MODELS.register_module()
class PaddedConvTranspose2d(_PaddedConvTranspose, nn.ConvTranspose2d):
    """``nn.ConvTranspose2d`` with any padding and stride. The other arguments and state are its.

    Without its bias it is the exact adjoint of the zero-filled `PaddedConv2d` with the same
    settings and weight: it cuts from its result the cells which that layer adds to its input.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        kernel_size: As in ``nn.ConvTranspose2d``.
        stride: As in ``nn.ConvTranspose2d``.
        padding: As in `PaddedConv2d`.
        output_padding: Cells beyond the least possible length, fewer than ``stride``. With None, a
            named padding gives the ``'nearest'`` length of `mmext.utils.conv_input_length`, so that
            ``'same'`` multiplies the size by the stride. A number gives torch's length.
        groups: As in ``nn.ConvTranspose2d``.
        bias: As in ``nn.ConvTranspose2d``.
        dilation: As in ``nn.ConvTranspose2d``.
        padding_mode: Must be ``'zeros'``, as in torch.
        device: As in ``nn.ConvTranspose2d``.
        dtype: As in ``nn.ConvTranspose2d``.
        extra: As in `PaddedConv2d`.

    Example:
        >>> import torch
        >>> from mmext.models import PaddedConvTranspose2d
        >>> conv = PaddedConvTranspose2d(3, 8, 3, stride=2, padding="same")
        >>> conv(torch.rand(1, 3, 9, 9)).shape
        torch.Size([1, 8, 18, 18])
    """

    _rank = 2


@MODELS.register_module()
class PaddedConvTranspose3d(_PaddedConvTranspose, nn.ConvTranspose3d):
    """`PaddedConvTranspose2d` for ``[B, C, D, H, W]``.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        kernel_size: As in ``nn.ConvTranspose3d``.
        stride: As in ``nn.ConvTranspose3d``.
        padding: As in `PaddedConvTranspose2d`.
        output_padding: As in `PaddedConvTranspose2d`.
        groups: As in ``nn.ConvTranspose3d``.
        bias: As in ``nn.ConvTranspose3d``.
        dilation: As in ``nn.ConvTranspose3d``.
        padding_mode: As in `PaddedConvTranspose2d`.
        device: As in ``nn.ConvTranspose3d``.
        dtype: As in ``nn.ConvTranspose3d``.
        extra: As in `PaddedConvTranspose2d`.
    """

    _rank = 3

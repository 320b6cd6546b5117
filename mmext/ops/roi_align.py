"""RoIAlign (He et al., 2017), for horizontal and rotated RoIs.

In both, a sample more than one cell off the map is zero, and a nearer one takes the border's value.
A RoI with a field that is not finite gives zeros and no gradient. A batch index that is out of
range is an error on a CPU, and gives zeros on a GPU. A huge RoI costs no more than its part on the
map. RoIs may have any floating type, and get no gradient. Unlike MMCV's, both take any strides.
"""

from typing import Any

from torch import Tensor, nn

from .runtime.gradients import refuse_tangents
from .runtime.layouts import Size, pairs
from .specs.roi_align import HORIZONTAL, ROTATED


def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    """The mean or maximum of a grid of bilinear samples in each bin of each RoI.

    Args:
        input: ``[N, C, H, W]``, contiguous or channels-last.
        rois: ``[K, 5]``, as ``(batch, x1, y1, x2, y2)``.
        output_size: The bins, as ``(height, width)`` or one number for both.
        spatial_scale: Cells for each unit of the RoIs.
        sampling_ratio: Samples along a bin's side, up to 1024. With 0 it is the side's length in
            cells, rounded up, so a RoI without area gives zeros.
        pool_mode: ``'avg'`` or ``'max'``. The first maximum wins, and a NaN wins over all.
        aligned: Put a cell's value at its centre. Without it a RoI is at least one cell large.

    Returns:
        ``[K, C, height, width]``, in the input's type and layout.

    Example:
        >>> import torch
        >>> from mmext.ops import roi_align
        >>> features = torch.arange(16.0).view(1, 1, 4, 4)
        >>> roi_align(features, torch.tensor([[0.0, 0, 0, 4, 4]]), 2)[0, 0].tolist()
        [[2.5, 4.5], [10.5, 12.5]]
    """
    refuse_tangents("roi_align", input)
    (size,) = pairs("roi_align", output_size=output_size)
    return HORIZONTAL(input, rois, size, spatial_scale, sampling_ratio, pool_mode, aligned)[0]


def roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    output_size: Size,
    spatial_scale: float,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
) -> Tensor:
    """The mean of a grid of bilinear samples in each bin of each rotated RoI.

    Args:
        input: ``[N, C, H, W]``, contiguous or channels-last.
        rois: ``[K, 6]``, as ``(batch, cx, cy, w, h, angle)`` with the angle in radians.
        output_size: The bins, as ``(height, width)`` or one number for both.
        spatial_scale: Cells for each unit of the RoIs.
        sampling_ratio: Samples along a bin's side, up to 1024. With 0 it is the side's length in
            cells, rounded up, so a RoI without area gives zeros.
        aligned: Put a cell's value at its centre. Without it a RoI is at least one cell large.
        clockwise: Whether a positive angle turns a RoI clockwise on screen. As in MMCV it does not
            by default, so boxes from the rest of mmext need ``clockwise=True``.

    Returns:
        ``[K, C, height, width]``, in the input's type and layout.

    Example:
        >>> import torch
        >>> from mmext.ops import roi_align_rotated
        >>> rois = torch.tensor([[0.0, 32, 32, 40, 20, 0.5]])
        >>> roi_align_rotated(torch.rand(1, 8, 16, 16), rois, 7, 1 / 4, clockwise=True).shape
        torch.Size([1, 8, 7, 7])
    """
    refuse_tangents("roi_align_rotated", input)
    (size,) = pairs("roi_align_rotated", output_size=output_size)
    return ROTATED(input, rois, size, spatial_scale, sampling_ratio, aligned, clockwise)


class RoIAlignBase(nn.Module):
    """A layer that keeps a function's last arguments, as the attributes that it names."""

    _SETTINGS: tuple[str, ...]

    def _settings(self) -> list[Any]:
        return [getattr(self, name) for name in self._SETTINGS]

    def extra_repr(self) -> str:
        return ", ".join(map(repr, self._settings()))


class RoIAlign(RoIAlignBase):
    """:func:`roi_align` with its settings. Call it with the features and the RoIs.

    Args:
        output_size: The bins, as ``(height, width)`` or one number for both.
        spatial_scale: Cells for each unit of the RoIs.
        sampling_ratio: Samples along a bin's side, up to 1024. With 0 it is the side's length in
            cells, rounded up, so a RoI without area gives zeros.
        pool_mode: ``'avg'`` or ``'max'``. The first maximum wins, and a NaN wins over all.
        aligned: Put a cell's value at its centre. Without it a RoI is at least one cell large.
        use_torchvision: Must be False. It is accepted for MMCV's configs.
    """

    _SETTINGS = ("output_size", "spatial_scale", "sampling_ratio", "pool_mode", "aligned")

    def __init__(
        self,
        output_size: Size,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        pool_mode: str = "avg",
        aligned: bool = True,
        use_torchvision: bool = False,
    ) -> None:
        super().__init__()
        if use_torchvision:
            raise ValueError(
                "RoIAlign: use_torchvision must be False, got True. mmext always uses its own "
                "kernel, which samples as torchvision's does."
            )
        (self.output_size,) = pairs("RoIAlign", output_size=output_size)
        self.spatial_scale, self.sampling_ratio = float(spatial_scale), sampling_ratio
        self.pool_mode, self.aligned = pool_mode, aligned

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        """Pool the features of each RoI.

        Args:
            input: ``[N, C, H, W]``, contiguous or channels-last.
            rois: ``[K, 5]``, as ``(batch, x1, y1, x2, y2)``.

        Returns:
            ``[K, C, height, width]``, in the input's type and layout.
        """
        return roi_align(input, rois, *self._settings())


class RoIAlignRotated(RoIAlignBase):
    """:func:`roi_align_rotated` with its settings. Call it with the features and the RoIs.

    Args:
        output_size: The bins, as ``(height, width)`` or one number for both.
        spatial_scale: Cells for each unit of the RoIs.
        sampling_ratio: Samples along a bin's side, up to 1024. With 0 it is the side's length in
            cells, rounded up, so a RoI without area gives zeros.
        aligned: Put a cell's value at its centre. Without it a RoI is at least one cell large.
        clockwise: Whether a positive angle turns a RoI clockwise on screen. As in MMCV it does not
            by default, so boxes from the rest of mmext need ``clockwise=True``.
    """

    _SETTINGS = ("output_size", "spatial_scale", "sampling_ratio", "aligned", "clockwise")

    def __init__(
        self,
        output_size: Size,
        spatial_scale: float,
        sampling_ratio: int = 0,
        aligned: bool = True,
        clockwise: bool = False,
    ) -> None:
        super().__init__()
        (self.output_size,) = pairs("RoIAlignRotated", output_size=output_size)
        self.spatial_scale, self.sampling_ratio = float(spatial_scale), sampling_ratio
        self.aligned, self.clockwise = aligned, clockwise

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        """Pool the features of each RoI.

        Args:
            input: ``[N, C, H, W]``, contiguous or channels-last.
            rois: ``[K, 6]``, as ``(batch, cx, cy, w, h, angle)`` with the angle in radians.

        Returns:
            ``[K, C, height, width]``, in the input's type and layout.
        """
        return roi_align_rotated(input, rois, *self._settings())

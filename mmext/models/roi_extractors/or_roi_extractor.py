"""The RRoI layer: rotated RoIAlign, and an oriented response convolution on what it pools."""

from collections.abc import Sequence

from torch import Tensor, nn

from mmext.registry import MODELS
from mmext.utils import UserError

from ..layers import ORConv2d, RotationInvariantPooling
from .roi_extractor import RoIExtractor


@MODELS.register_module()
class ORRoIExtractor(RoIExtractor):
    """``RoIAlignRotated``, then ``ORConv2d``, then optionally the maximum over orientations.

    With that maximum and 4 or 8 rotations, turning a square RoI by 90 degrees turns its result and
    keeps the values. The convolution has no bias, since a bias per rotation would break this.

    Args:
        roi_layer: A ``RoIAlignRotated``, as in :class:`RoIExtractor`.
        in_channels: Channels of each level.
        out_channels: Channels of the result. With ``pool_orientations`` that is the number of
            filters; without it, the filters times ``rotations``.
        featmap_strides: Pixels per cell for each level, the finest first.
        finest_scale: As in :class:`RoIExtractor`.
        rotations: The rotations of each filter: 1, 2, 4 or 8.
        pool_orientations: Whether to keep only each filter's strongest rotation.
        init_cfg: MMEngine's initialisation config.
    """

    def __init__(
        self,
        roi_layer: dict,
        *,
        in_channels: int,
        out_channels: int,
        featmap_strides: Sequence[float],
        finest_scale: float = 56,
        rotations: int = 8,
        pool_orientations: bool = True,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(roi_layer, out_channels, featmap_strides, finest_scale, init_cfg)
        if not self.rotated:
            raise UserError(
                f"ORRoIExtractor: roi_layer.type must be 'RoIAlignRotated', got "
                f"{roi_layer['type']!r}. For horizontal RoIs use mmext.RoIExtractor."
            )
        if rotations not in (1, 2, 4, 8):
            raise UserError(f"ORRoIExtractor: rotations must be 1, 2, 4 or 8, got {rotations}.")
        if not pool_orientations and out_channels % rotations:
            raise UserError(
                f"ORRoIExtractor: without pool_orientations, out_channels must be a multiple of "
                f"the {rotations} rotations, got {out_channels}."
            )
        self.in_channels = in_channels
        filters = out_channels if pool_orientations else out_channels // rotations
        self.or_conv = ORConv2d(in_channels, filters, 3, (1, rotations), padding=1, bias=False)
        self.or_pool = (
            RotationInvariantPooling(nOrientation=rotations) if pool_orientations else nn.Identity()
        )

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        """Pool and convolve the features of each RoI.

        Args:
            feats: ``[B, C, H, W]`` for each level, the finest first.
            rois: ``[N, 6]``, as ``(batch, cx, cy, w, h, angle)``.
            roi_scale_factor: Enlarges the RoIs after their levels are chosen.

        Returns:
            ``[N, out_channels, ph, pw]``.
        """
        return self.or_pool(self.or_conv(super().forward(feats, rois, roi_scale_factor)))

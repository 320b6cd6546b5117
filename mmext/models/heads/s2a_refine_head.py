"""The second head of S2ANet, which detects on features aligned with the first head's boxes."""

from collections.abc import Sequence
from typing import Any

from mmcv.cnn import ConvModule
from torch import Tensor, nn

from mmext.registry import MODELS
from mmext.utils import UserError

from ..layers import ORConv2d, RotationInvariantPooling
from .s2a_head import S2AHead


@MODELS.register_module()
class S2ARefineHead(S2AHead):
    """Align, convolve at eight rotations, then classify and regress.

    The box branch sees every rotation and the class branch only the strongest. The head's anchors
    are the ``rois`` of the head before it, so it takes no anchor generator. :meth:`forward` takes
    the result of :meth:`feature_refine`.

    Args:
        num_classes: Classes, without the background.
        in_channels: Channels of each input level.
        frm_cfg: Config of the ``AlignConv``. Its ``feat_channels`` is ``in_channels`` by default,
            and its ``kernel_size`` 3.
        feat_channels: Channels inside the head, a multiple of ``rotations``.
        rotations: Those of the ``ORConv2d``: 1, 2, 4 or 8. With 1 it is a plain convolution, all
            of whose channels both branches see.
        **kwargs: The other arguments of :class:`S2AHead`.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        *,
        frm_cfg: dict,
        feat_channels: int = 256,
        rotations: int = 8,
        **kwargs: Any,
    ) -> None:
        if rotations not in (1, 2, 4, 8):
            raise UserError(f"S2ARefineHead: rotations must be 1, 2, 4 or 8, got {rotations!r}.")
        if feat_channels <= 0 or feat_channels % rotations:
            raise UserError(
                f"S2ARefineHead: feat_channels must be a multiple of its {rotations} rotations, "
                f"got {feat_channels}."
            )
        if "anchor_generator" in kwargs:
            raise UserError(
                "S2ARefineHead takes its anchors from the head before it and its strides from "
                "frm_cfg. Remove its anchor_generator."
            )
        align = MODELS.build({"feat_channels": in_channels, "kernel_size": 3, **frm_cfg})
        if align.feat_channels != in_channels:
            raise UserError(
                f"S2ARefineHead: frm_cfg.feat_channels must equal in_channels={in_channels}, "
                f"got {align.feat_channels}."
            )
        self.rotations = rotations
        # The generator only tells which cells lie on a batch's padding.
        grid = {"type": "mmext.RotatedAnchorGenerator", "strides": align.strides}
        super().__init__(
            num_classes, in_channels, anchor_generator=grid, feat_channels=feat_channels, **kwargs
        )
        self.feat_refine_module = align

    def feature_refine(self, x: Sequence[Tensor], rois: Tensor) -> list[Tensor]:
        """Align each level with the boxes of its cells.

        Args:
            x: ``[B, C, H, W]`` for each level.
            rois: ``[B, N, 5]`` boxes from the head before.

        Returns:
            ``[B, C, H, W]`` for each level.
        """
        return self.feat_refine_module(x, rois)

    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Classify and regress on all levels.

        Args:
            x: ``[B, C, H, W]`` for each level, from :meth:`feature_refine`.

        Returns:
            Each level's ``[B, num_classes, H, W]`` logits, and each level's ``[B, 5, H, W]``
            deltas.
        """
        filters = self.or_conv.rotate_arf()
        levels = [self.forward_single(level, filters) for level in x]
        return [scores for scores, _ in levels], [deltas for _, deltas in levels]

    def forward_single(self, x: Tensor, filters: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Classify and regress on one level.

        Args:
            x: ``[B, C, H, W]`` aligned features.
            filters: The result of ``or_conv.rotate_arf()``, if it is already computed.

        Returns:
            ``[B, num_classes, H, W]`` logits and ``[B, 5, H, W]`` deltas.
        """
        oriented = self.or_conv(x, filters)
        invariant = self.or_pool(oriented)
        for conv in self.cls_convs:
            invariant = conv(invariant)
        return self.retina_cls(invariant), self._box_branch(oriented)

    def regress(self, x: Sequence[Tensor]) -> list[Tensor]:
        """Run the box branch alone.

        Args:
            x: ``[B, C, H, W]`` for each level, from :meth:`feature_refine`.

        Returns:
            ``[B, 5, H, W]`` deltas for each level.
        """
        filters = self.or_conv.rotate_arf()
        return [self._box_branch(self.or_conv(level, filters)) for level in x]

    def _init_layers(self) -> None:
        width = self.feat_channels
        filters = width // self.rotations
        self.or_conv = ORConv2d(self.in_channels, filters, 3, (1, self.rotations), padding=1)
        self.or_pool = (
            RotationInvariantPooling(width, self.rotations) if self.rotations > 1 else nn.Identity()
        )
        cls_widths = [filters] + [width] * self.stacked_convs
        self.cls_convs = self._tower(cls_widths[:-1])
        self.reg_convs = self._tower([width] * self.stacked_convs)
        self.retina_cls = nn.Conv2d(cls_widths[-1], self.cls_out_channels, 3, padding=1)
        self.retina_reg = nn.Conv2d(width, 5, 3, padding=1)

    def _tower(self, input_widths: Sequence[int]) -> nn.ModuleList:
        kinds = {"conv_cfg": self.conv_cfg, "norm_cfg": self.norm_cfg}
        return nn.ModuleList(
            ConvModule(width, self.feat_channels, 3, padding=1, **kinds) for width in input_widths
        )

    def _anchors(self, maps: Sequence[Tensor], rois: Tensor | None) -> Tensor:
        if rois is None:
            raise UserError(
                "S2ARefineHead needs the rois of a head before it. Use it as the bbox_head_refine "
                "of an S2ANet."
            )
        return super()._anchors(maps, rois)

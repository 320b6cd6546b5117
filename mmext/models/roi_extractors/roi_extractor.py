"""Features for each RoI, from the pyramid level that suits its size."""

from collections.abc import Sequence

import torch
from mmdet.models.roi_heads.roi_extractors import BaseRoIExtractor
from torch import Tensor, nn

from mmext import ops
from mmext.ops.multilevel_roi import can_extract_at_once
from mmext.registry import MODELS
from mmext.utils import UserError

from ..module_hooks import has_hooks
from ..task_modules.precision import to_float32

_LAYERS = ("RoIPool", "RoIAlign", "RoIAlignRotated")


@MODELS.register_module()
class RoIExtractor(BaseRoIExtractor):
    """MMDetection's ``SingleRoIExtractor`` on mmext's operators, for rotated RoIs too.

    RoIs are ``(batch, x1, y1, x2, y2)``, or ``(batch, cx, cy, w, h, angle)`` for
    ``RoIAlignRotated``, in the image's pixels. They keep their precision beside half-precision
    features. Every level gets a gradient, with RoIs or without, as DDP requires.

    Args:
        roi_layer: ``type``, which is ``'RoIPool'``, ``'RoIAlign'`` or ``'RoIAlignRotated'``, and
            that module's arguments other than ``spatial_scale``. ``clockwise`` is true unless it
            is given, since that is how mmext's boxes turn.
        out_channels: Channels of each level, and so of the result.
        featmap_strides: Pixels per cell for each level, the finest first.
        finest_scale: A RoI whose area has a root under twice this many pixels goes to the first
            level. Each doubling moves it up a level.
        init_cfg: MMEngine's initialisation config.
    """

    def __init__(
        self,
        roi_layer: dict,
        out_channels: int,
        featmap_strides: Sequence[float],
        finest_scale: float = 56,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        if not featmap_strides or min(featmap_strides) <= 0 or finest_scale <= 0:
            raise UserError(
                f"{type(self).__name__} needs positive featmap_strides, one a level, and a "
                f"positive finest_scale, got {featmap_strides} and {finest_scale}."
            )
        super().__init__(roi_layer, out_channels, featmap_strides, init_cfg)
        self.in_channels = out_channels
        self.finest_scale = finest_scale
        self.rotated = isinstance(self.roi_layers[0], ops.RoIAlignRotated)

    def build_roi_layers(self, layer_cfg: dict, featmap_strides: Sequence[float]) -> nn.ModuleList:
        """Build the pooling layers.

        Args:
            layer_cfg: The constructor's ``roi_layer``.
            featmap_strides: Pixels per cell for each level.

        Returns:
            A layer of ``mmext.ops`` for each level.
        """
        name, settings = type(self).__name__, dict(layer_cfg)
        kind = str(settings.pop("type", None)).removeprefix("mmext.")
        if kind not in _LAYERS:
            raise UserError(f"{name}: roi_layer.type must be one of {_LAYERS}, got {kind!r}.")
        if kind == "RoIAlignRotated":
            settings.setdefault("clockwise", True)
        try:
            return super().build_roi_layers(
                {"type": getattr(ops, kind), **settings}, featmap_strides
            )
        except TypeError as error:
            raise UserError(
                f"{name} cannot make a {kind} from roi_layer={dict(layer_cfg)}: {error}. Give it "
                "that layer's arguments without spatial_scale, and _delete_=True if a base "
                "config has another layer's."
            ) from error

    def map_roi_levels(self, rois: Tensor, num_levels: int) -> Tensor:
        """Choose each RoI's level by its area. One that has no size, or NaN, goes to the first.

        Args:
            rois: ``[N, 5]``, or ``[N, 6]`` if rotated.
            num_levels: The number of levels.

        Returns:
            ``[N]`` int64 levels.
        """
        sides = rois[:, 3:5] if self.rotated else rois[:, 3:5] - rois[:, 1:3]
        scale = (sides[:, 0] * sides[:, 1]).sqrt()
        levels = torch.log2(scale / self.finest_scale + 1e-6).floor()
        return levels.nan_to_num(0).clamp(0, num_levels - 1).long()

    def roi_rescale(self, rois: Tensor, scale_factor: float) -> Tensor:
        """Scale RoIs about their centres.

        Args:
            rois: ``[N, 5]``, or ``[N, 6]`` if rotated.
            scale_factor: The factor on both sides.

        Returns:
            RoIs in the shape of ``rois``.
        """
        if self.rotated:
            return torch.cat([rois[:, :3], rois[:, 3:5] * scale_factor, rois[:, 5:]], 1)
        return super().roi_rescale(rois, scale_factor)

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        """Pool the features of each RoI from its level.

        Args:
            feats: ``[B, C, H, W]`` for each level, the finest first.
            rois: ``[N, 5]``, or ``[N, 6]`` if rotated.
            roi_scale_factor: Enlarges the RoIs after their levels are chosen.

        Returns:
            ``[N, C, ph, pw]``, in the RoIs' order and the first level's memory layout.
        """
        self._check(feats, rois)
        rois = to_float32(rois)
        scaled = rois if roi_scale_factor is None else self.roi_rescale(rois, roi_scale_factor)
        if len(feats) == 1:
            return self.roi_layers[0](feats[0], scaled)
        levels = self.map_roi_levels(rois, len(feats))
        if can_extract_at_once(self.roi_layers) and not any(map(has_hooks, self.roi_layers)):
            return ops.multilevel_roi_extract(feats, scaled, levels, self.roi_layers)
        return self._level_by_level(feats, scaled, levels)

    def _level_by_level(self, feats: Sequence[Tensor], rois: Tensor, levels: Tensor) -> Tensor:
        """For other layers, hooked ones, or over 8 levels. It waits for a GPU once a level."""
        rows = [(levels == level).nonzero().squeeze(1) for level in range(len(feats))]
        # A level without RoIs is pooled too, which ties it to the graph with a zero gradient.
        parts = [
            layer(feat, rois[index])
            for layer, feat, index in zip(self.roi_layers, feats, rows, strict=True)
        ]
        pooled = torch.empty(
            (len(rois), *parts[0].shape[1:]),
            dtype=parts[0].dtype,
            device=parts[0].device,
            memory_format=torch.channels_last if feats[0].stride(1) == 1 else None,
        )
        for index, part in zip(rows, parts, strict=True):
            pooled[index] = part.to(pooled.dtype)
        return pooled

    def _check(self, feats: Sequence[Tensor], rois: Tensor) -> None:
        name = type(self).__name__
        if len(feats) != self.num_inputs:
            raise UserError(
                f"{name} has {self.num_inputs} featmap_strides but got {len(feats)} feature "
                "levels. Give it a stride for each level that it is to pool from."
            )
        if any(feat.dim() != 4 or feat.size(1) != self.in_channels for feat in feats):
            raise UserError(
                f"{name} was built for levels of shape [B, {self.in_channels}, H, W], got "
                f"{[list(feat.shape) for feat in feats]}. Set its channels to the neck's."
            )
        if rois.shape[1:] != (6 if self.rotated else 5,):
            raise UserError(
                f"{name} got RoIs of shape {list(rois.shape)} for its "
                f"{type(self.roi_layers[0]).__name__}. RoIAlignRotated takes [N, 6] as (batch, "
                "cx, cy, w, h, angle), and the other layers [N, 5] as (batch, x1, y1, x2, y2)."
            )

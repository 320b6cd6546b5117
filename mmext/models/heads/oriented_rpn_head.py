"""The first stage of Oriented R-CNN, which turns horizontal anchors into rotated proposals."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.models.dense_heads import RPNHead
from mmdet.models.task_modules import anchor_inside_flags
from mmdet.structures.bbox import convert_box_type, get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from mmext import ops
from mmext.registry import MODELS
from mmext.structures import RotatedBoxes
from mmext.utils import UserError
from mmext.utils.arguments import check_keys

from ..task_modules.precision import to_float32
from ..task_modules.sampling import draw_samples, is_random_sampler
from .anchors import (
    AnchorCache,
    check_anchor_counts,
    check_levels,
    flatten_levels,
    match_anchors,
    unpadded_anchors,
)
from .ground_truth import image_name
from .losses import is_cross_entropy, is_l1
from .postprocess import final_boxes

# What RPNHead's loss calls, and the batched one does not.
_LOSS_STEPS = ("get_anchors", "get_targets", "_get_targets_single", "loss_by_feat_single")


@MODELS.register_module()
class OrientedRPNHead(RPNHead):
    """MMDetection's ``RPNHead`` with rotated proposals: ``[K, 5]`` tensors, the best first.

    Args:
        in_channels: Channels of each input level.
        bbox_coder: Config of a ``MidpointOffsetCoder``.
        **kwargs: The other arguments of ``RPNHead``. The assigner in ``train_cfg`` needs
            ``RBbox2HBboxOverlaps2D``. ``test_cfg`` has ``nms``, and optionally ``nms_pre``,
            ``min_bbox_size`` and ``max_per_img``. NMS runs within each level: on the upright
            rectangles round the proposals, as published, or on the proposals themselves if
            ``nms.type`` is ``'nms_rotated'``.
    """

    def __init__(self, in_channels: int, *, bbox_coder: dict, **kwargs: Any) -> None:
        super().__init__(in_channels, bbox_coder=bbox_coder, **kwargs)
        if not hasattr(self.bbox_coder, "angle_version"):
            raise UserError(
                f"OrientedRPNHead needs a bbox_coder that gives rotated boxes, got "
                f"{type(self.bbox_coder).__name__}. Use mmext.MidpointOffsetCoder."
            )
        check_anchor_counts(self)
        self._anchor_cache = AnchorCache()

    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Score and regress the A anchors of each cell.

        Args:
            x: ``[B, C, H, W]`` for each level.

        Returns:
            Each level's ``[B, A, H, W]`` logits, and each level's ``[B, A * 6, H, W]`` deltas.
        """
        check_levels(self, x)
        scores, deltas = super().forward(x)
        # MMDetection makes the anchors in the type of the scores, which autocast would lower.
        return [to_float32(level) for level in scores], [to_float32(level) for level in deltas]

    def loss_by_feat(
        self,
        cls_scores: Sequence[Tensor],
        bbox_preds: Sequence[Tensor],
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData | None] | None = None,
    ) -> dict[str, list[Tensor]]:
        """Compute the losses from the outputs of :meth:`forward`.

        With the published sampler and losses, only the sampled anchors are computed, for all levels
        at once, and the host waits for a GPU once.

        Args:
            cls_scores: ``[B, A, H, W]`` logits for each level.
            bbox_preds: ``[B, A * 6, H, W]`` deltas for each level.
            batch_gt_instances: Each image's ``bboxes``, ``[K, 5]``, and ``labels``, ``[K]``.
            batch_img_metas: Each image's meta information, such as ``img_shape`` and
                ``scale_factor``.
            batch_gt_instances_ignore: Each image's ignored regions, if any.

        Returns:
            The terms of ``loss_rpn_cls`` and ``loss_rpn_bbox``, whose sums are ``RPNHead``'s.
        """
        objects, metas, ignored = batch_gt_instances, batch_img_metas, batch_gt_instances_ignore
        if not self._has_published_losses() or self._overrides_a_loss_step():
            return super().loss_by_feat(cls_scores, bbox_preds, objects, metas, ignored)
        anchors = self._anchor_cache.get(self.prior_generator, cls_scores)
        usable = [self._usable(cls_scores, anchors, meta) for meta in metas]
        batch, ignored = anchors.expand(len(metas), -1, -1), ignored or [None] * len(metas)
        match = match_anchors(self.assigner, batch, objects, ignored, usable)
        picks = draw_samples(self.sampler, match.unbind())

        positives, negatives, targets = [], [], []
        for image, (positive, negative) in enumerate(picks):
            if not len(positive) + len(negative) and not usable[image].any():
                raise UserError(
                    f"{image_name(metas[image])} has no anchor that lies wholly on it. Use smaller "
                    "anchors, or set train_cfg.rpn.allowed_border=-1."
                )
            positives.append(positive + image * len(anchors))
            negatives.append(negative + image * len(anchors))
            boxes = get_box_tensor(objects[image].bboxes).reshape(-1, 5)
            targets.append(boxes[match[image][positive] - 1])
        avg_factor = sum(max(len(rows), 1) for rows in positives + negatives)
        rows, count = torch.cat(positives + negatives), sum(map(len, positives))

        scores = flatten_levels(cls_scores, 1).flatten(0, 1).index_select(0, rows)
        # Given class indices, the loss would synchronise to build this one-hot column.
        wanted, weights = torch.zeros_like(scores), torch.ones_like(scores)
        wanted[:count] = 1
        if self.train_cfg["pos_weight"] > 0:
            weights[:count] = self.train_cfg["pos_weight"]
        deltas = flatten_levels(bbox_preds, self.bbox_coder.encode_size).flatten(0, 1)
        deltas = deltas.index_select(0, rows[:count])
        coded = self.bbox_coder.encode(anchors[rows[:count] % len(anchors)], torch.cat(targets))
        return {
            "loss_rpn_cls": [self.loss_cls(scores, wanted, weights, avg_factor=avg_factor)],
            "loss_rpn_bbox": [self.loss_bbox(deltas, coded, avg_factor=avg_factor)],
        }

    def predict_by_feat(
        self,
        cls_scores: Sequence[Tensor],
        bbox_preds: Sequence[Tensor],
        score_factors: None = None,
        batch_img_metas: Sequence[dict] = (),
        cfg: Mapping[str, Any] | None = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        """Decode proposals as ``RPNHead`` does, with one NMS for the whole batch.

        Args:
            cls_scores: ``[B, A, H, W]`` logits for each level.
            bbox_preds: ``[B, A * 6, H, W]`` deltas for each level.
            score_factors: Unused.
            batch_img_metas: Each image's meta information, such as ``img_shape`` and
                ``scale_factor``.
            cfg: Replaces ``test_cfg``.
            rescale: Whether to give boxes in the pixels of the image before resizing.
            with_nms: Whether to apply NMS.

        Returns:
            Each image's proposals, the best first: ``[K, 5]`` ``bboxes``, ``scores`` and
            ``labels``.
        """
        cfg = self.test_cfg if cfg is None else cfg
        anchors = self._anchor_cache.get(self.prior_generator, cls_scores, cls_scores[0].dtype)
        levels = anchors.split([s.shape[2:].numel() * self.num_base_priors for s in cls_scores])
        candidates = [
            self._predict_by_feat_single(
                [level[image].detach() for level in cls_scores],
                [level[image].detach() for level in bbox_preds],
                None,
                levels,
                meta,
                cfg,
                rescale,
            )
            for image, meta in enumerate(batch_img_metas)
        ]
        return self._select(candidates, cfg, with_nms)

    def _has_published_losses(self) -> bool:
        plain = is_cross_entropy(self.loss_cls) and is_l1(self.loss_bbox)
        random = is_random_sampler(self.sampler) and not self.sampler.add_gt_as_proposals
        return plain and random and self.use_sigmoid_cls and not self.reg_decoded_bbox

    def _overrides_a_loss_step(self) -> bool:
        return any(getattr(type(self), name) is not getattr(RPNHead, name) for name in _LOSS_STEPS)

    def _usable(self, maps: Sequence[Tensor], anchors: Tensor, meta: dict) -> Tensor:
        unpadded = unpadded_anchors(self.prior_generator, maps, meta)
        if unpadded is None:
            unpadded = anchors.new_ones(len(anchors), dtype=torch.bool)
        border = self.train_cfg["allowed_border"]
        return anchor_inside_flags(anchors, unpadded, meta["img_shape"], border)

    def _bbox_post_process(
        self,
        results: InstanceData,
        cfg: Mapping[str, Any],
        rescale: bool = False,
        with_nms: bool = True,
        img_meta: dict | None = None,
    ) -> InstanceData:
        """Finish one image's candidates. :meth:`_select` picks among those of the whole batch."""
        convention = self.bbox_coder.angle_version
        results.bboxes = final_boxes(results.bboxes, convention, img_meta if rescale else None)
        return results

    def _select(
        self, candidates: Sequence[InstanceData], cfg: Mapping[str, Any], with_nms: bool
    ) -> list[InstanceData]:
        boxes, scores, levels = (
            torch.cat([image[key] for image in candidates])
            for key in ("bboxes", "scores", "level_ids")
        )
        images = len(candidates)
        owners = torch.cat([torch.full_like(c.level_ids, i) for i, c in enumerate(candidates)])
        # Boxes that are too small go to an image after the last, which nobody reads.
        owners = owners.where((boxes[:, 2:4] > cfg.get("min_bbox_size", 0)).all(dim=1), images)
        keep, most = torch.arange(len(boxes), device=boxes.device), -1
        if with_nms:
            rivals, nms = boxes, dict(cfg["nms"])
            if nms.get("type") != "nms_rotated":
                rivals = convert_box_type(rivals, src_type=RotatedBoxes, dst_type="hbox")
            # NMS would apply these two settings to the whole batch, but they are an image's.
            limits = nms.pop("max_num", -1), cfg.get("max_per_img", -1)
            most = min((limit for limit in limits if limit > 0), default=-1)
            groups = owners * self.prior_generator.num_levels
            if not nms.pop("class_agnostic", False):
                groups = groups + levels
            keep = ops.batched_nms(rivals, scores, groups, nms)[1]
        owners, order = owners[keep].sort(stable=True)
        ends = torch.searchsorted(owners, torch.arange(1, images + 1, device=boxes.device))
        by_image = keep[order].tensor_split(ends.tolist())[:images]
        return [
            InstanceData(bboxes=boxes[rows], scores=scores[rows], labels=torch.zeros_like(rows))
            for rows in (rows[:most] if most > 0 else rows for rows in by_image)
        ]


def check_proposal_settings(settings: Mapping[str, Any], name: str) -> None:
    """Refuse a dict that :class:`OrientedRPNHead` could not pick proposals by."""
    check_keys(settings, ("nms_pre", "min_bbox_size", "nms", "max_per_img"), name, ("nms",))
    check_keys(settings["nms"], ("type", "iou_threshold"), f"{name}.nms", ("iou_threshold",))
    kind = settings["nms"].get("type", "nms")
    if kind not in ("nms", "nms_rotated"):
        raise UserError(f"{name}.nms.type must be 'nms' or 'nms_rotated', got {kind!r}.")

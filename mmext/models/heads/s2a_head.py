"""The first head of S2ANet, which turns upright anchors into rotated boxes."""

from collections.abc import Sequence

import torch
from mmdet.models.dense_heads import RetinaHead
from mmdet.models.task_modules import MaxIoUAssigner
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmext import ops
from mmext.registry import MODELS
from mmext.structures import RotatedBoxes
from mmext.utils import UserError
from mmext.utils.arguments import check_keys

from ..cpu_layers import converted, for_sparse_grad
from ..dense_prediction import DensePrediction
from ..layers.or_conv import counting_channels
from .anchors import (
    AnchorCache,
    check_anchor_counts,
    check_levels,
    flatten_levels,
    unpadded_anchors,
)
from .assignment import AssignerInterface, Candidates, find_interface, object_rows
from .box_loss import box_loss, check_box_loss, takes_both_forms
from .ground_truth import checked_ground_truth
from .losses import LabelForm, class_loss, find_label_form
from .postprocess import Postprocess, final_boxes

_FOCAL_LOSS = {"type": "mmdet.FocalLoss", "use_sigmoid": True, "gamma": 2.0, "alpha": 0.25}
_SMOOTH_L1_LOSS = {"type": "mmdet.SmoothL1Loss", "beta": 0.11}
_INIT_CFG = {
    "type": "Normal",
    "layer": "Conv2d",
    "std": 0.01,
    "override": {"type": "Normal", "name": "retina_cls", "std": 0.01, "bias_prob": 0.01},
}


@MODELS.register_module()
class S2AHead(RetinaHead):
    """RetinaNet's head for rotated boxes. In S2ANet its boxes are the next head's anchors.

    The layers are MMDetection's. Losses and predictions are computed on all levels at once, in
    float32 or better. Below, ``rois`` is ``[B, N, 5]``: every image's own anchors in pixels, by
    level, row and column. Without it the anchor generator's are used.

    Args:
        num_classes: Classes, without the background.
        in_channels: Channels of each input level.
        anchor_generator: Config of a ``RotatedAnchorGenerator``, or of a generator of horizontal
            anchors such as ``PriorBoxGenerator``, whose anchors get the angle 0.
        bbox_coder: Config of a ``DeltaXYWHTRBBoxCoder``. Predictions follow its ``angle_version``.
        feat_channels: Channels inside the head.
        stacked_convs: Hidden convolutions in each of the two branches.
        conv_cfg: Their kind of convolution. An ``ORConv2d`` gives ``feat_channels`` channels.
        norm_cfg: Their normalisation, if any. The levels share it, so prefer ``GN`` to ``BN``.
        loss_cls: A loss with ``use_sigmoid=True``, on class indices or on soft labels. By default
            the focal loss.
        loss_bbox: By default smooth L1 with ``beta=0.11``.
        reg_decoded_bbox: Whether ``loss_bbox`` compares boxes instead of deltas.
        train_cfg: ``assigner``, which may read anchors, levels or predictions, and optionally
            ``allowed_border`` (if not negative, anchors with their centre further off the image are
            left out) and ``pos_weight``.
        test_cfg: ``score_thr``, ``nms_pre``, ``nms_pre_by_anchor``, ``min_bbox_size``, ``nms`` and
            ``max_per_img``.
        init_cfg: By default RetinaNet's.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        *,
        anchor_generator: dict,
        bbox_coder: dict,
        feat_channels: int = 256,
        stacked_convs: int = 2,
        conv_cfg: dict | None = None,
        norm_cfg: dict | None = None,
        loss_cls: dict = _FOCAL_LOSS,
        loss_bbox: dict = _SMOOTH_L1_LOSS,
        reg_decoded_bbox: bool = False,
        train_cfg: dict | None = None,
        test_cfg: dict | None = None,
        init_cfg: dict | list[dict] | None = _INIT_CFG,
    ) -> None:
        name = type(self).__name__
        if stacked_convs < 0:
            raise UserError(f"{name}: stacked_convs must be 0 or more, got {stacked_convs}.")
        if not loss_cls.get("use_sigmoid", False):
            raise UserError(f"{name} scores each class by itself: set loss_cls.use_sigmoid=True.")
        if train_cfg is not None:
            # Every MMRotate config has `debug`, which MMDetection does not read either.
            known = ("assigner", "allowed_border", "pos_weight", "debug")
            check_keys(train_cfg, known, f"{name}'s train_cfg", required=("assigner",))
        # A mistake here should show now, not when the first epoch's validation starts.
        Postprocess.from_config(test_cfg)
        super().__init__(
            num_classes,
            in_channels,
            anchor_generator=anchor_generator,
            bbox_coder=bbox_coder,
            feat_channels=feat_channels,
            stacked_convs=stacked_convs,
            conv_cfg=counting_channels(conv_cfg),
            norm_cfg=norm_cfg,
            loss_cls=loss_cls,
            loss_bbox=loss_bbox,
            reg_decoded_bbox=reg_decoded_bbox,
            train_cfg=train_cfg,
            test_cfg=test_cfg,
            init_cfg=init_cfg,
        )
        check_anchor_counts(self)
        if self.bbox_coder.encode_size != 5:
            raise UserError(
                f"{name} needs a bbox_coder between rotated boxes, got "
                f"{type(self.bbox_coder).__name__}. Use mmext.DeltaXYWHTRBBoxCoder."
            )
        self._interface = AssignerInterface()
        self._label_form: LabelForm = "indices"
        if train_cfg is not None:
            strides = self.prior_generator.strides
            self._interface = find_interface(self.assigner, strides, num_classes, name)
            self._label_form = find_label_form(self)
            weighted = self._interface.predictions and self._label_form != "indices"
            check_box_loss(self, weighted=weighted, both_forms=takes_both_forms(self.loss_bbox))
        if train_cfg is not None and isinstance(self.assigner, MaxIoUAssigner):
            # At 0, an object that touches no anchor ties with all of them and takes them all.
            least = torch.finfo(torch.float32).tiny
            self.assigner.min_pos_iou = max(self.assigner.min_pos_iou, least)
        self.retina_reg: nn.Conv2d = converted(self.retina_reg, for_sparse_grad)
        # A normalisation spreads the gradient over every cell.
        if norm_cfg is None:
            for layer in self.reg_convs:
                layer.conv = converted(layer.conv, for_sparse_grad)
        self._anchor_cache = AnchorCache(rotated=True)

    def regress(self, x: Sequence[Tensor]) -> list[Tensor]:
        """Run the box branch alone.

        Args:
            x: ``[B, C, H, W]`` for each level.

        Returns:
            ``[B, A * 5, H, W]`` deltas for each level.
        """
        return [self._box_branch(level) for level in x]

    def refine_bboxes(self, bbox_preds: Sequence[Tensor], rois: Tensor | None = None) -> Tensor:
        """Decode every anchor's deltas into the next head's ``rois``.

        Args:
            bbox_preds: ``[B, A * 5, H, W]`` deltas for each level.
            rois: ``[B, N, 5]`` anchors. By default the anchor generator's.

        Returns:
            ``[B, N, 5]`` boxes, without a gradient.
        """
        deltas = flatten_levels([level.detach() for level in bbox_preds], 5)
        return self._decode(self._anchors(bbox_preds, rois), deltas)

    def loss_by_feat(
        self,
        cls_scores: Sequence[Tensor],
        bbox_preds: Sequence[Tensor],
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData | None] | None = None,
        rois: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Compute the losses from the outputs of :meth:`forward`.

        An object without area gets no positive anchor. A positive's soft label is the
        ``max_overlaps`` of an assigner that reads predictions, or else its predicted box's IoU.

        Args:
            cls_scores: ``[B, A * num_classes, H, W]`` logits for each level, with A anchors a cell.
            bbox_preds: ``[B, A * 5, H, W]`` deltas for each level.
            batch_gt_instances: Each image's ``bboxes``, ``[K, 5]``, and ``labels``, ``[K]``.
            batch_img_metas: Each image's meta information, such as ``img_shape`` and
                ``scale_factor``.
            batch_gt_instances_ignore: Each image's ignored regions, if any.
            rois: ``[B, N, 5]`` anchors. By default the anchor generator's.

        Returns:
            ``loss_cls`` and ``loss_bbox``. Both are divided by the number of positive anchors, to
            which each image adds at least 1. With soft labels from the assigner, a positive counts
            as its label, both there and in ``loss_bbox``, and the divisor is at least 1.
        """
        if self.train_cfg is None:
            raise UserError(f"{type(self).__name__} cannot train without model.train_cfg.")
        anchors = self._anchors(bbox_preds, rois)
        # Only assignment by the greatest IoU is sure to pass over an object without area.
        objects, ignored = checked_ground_truth(
            batch_gt_instances,
            batch_gt_instances_ignore,
            batch_img_metas,
            self.num_classes,
            need_area=not isinstance(self.assigner, MaxIoUAssigner),
        )
        for image in objects:
            image.bboxes = image.bboxes.to(anchors.dtype)
        usable = [
            self._usable(bbox_preds, *image) for image in zip(anchors, batch_img_metas, strict=True)
        ]
        scores = flatten_levels(cls_scores, self.cls_out_channels)
        deltas = flatten_levels(bbox_preds, 5)
        soft, predicted = self._label_form != "indices", None
        if soft or self._interface.predictions:
            predicted = self._decode(anchors, deltas.detach())
        levels = self._level_sizes(bbox_preds), self.prior_generator.strides
        candidates = Candidates(anchors, *levels, scores.detach(), predicted)
        match, fit = self._interface.match(self.assigner, candidates, objects, ignored, usable)
        positive = match > 0

        # Row 0 stands for every anchor that is not positive.
        rows = object_rows(match, objects).flatten()
        labels = torch.cat([rows.new_full((1,), self.num_classes), *(o.labels for o in objects)])
        boxes = torch.cat([anchors.new_ones(1, 5), *(image.bboxes for image in objects)])
        labels, weights = labels.index_select(0, rows), (match >= 0).flatten().to(scores.dtype)
        if self.train_cfg.get("pos_weight", -1) > 0:
            weights.masked_fill_(positive.flatten(), self.train_cfg["pos_weight"])
        quality = box_weights = None
        avg_factor = positive.sum(dim=1).clamp(min=1).sum().to(scores.dtype)
        if soft and fit is not None:
            quality = box_weights = fit.flatten().to(scores.dtype)
            avg_factor = quality.sum().clamp(min=1)
        elif soft and predicted is not None:
            ious = ops.box_iou_rotated(predicted.flatten(0, 1), boxes[rows], aligned=True)
            quality = ious.where(rows > 0, 0).clamp(0, 1)

        scores, deltas, anchors = (x.flatten(0, 1) for x in (scores, deltas, anchors))
        with torch.autocast(scores.device.type, enabled=False):
            return {
                "loss_cls": class_loss(
                    self.loss_cls, self._label_form, scores, labels, quality, weights, avg_factor
                ),
                "loss_bbox": box_loss(self, deltas, anchors, boxes, rows, box_weights, avg_factor),
            }

    @torch.no_grad()
    def predict_by_feat(
        self,
        cls_scores: Sequence[Tensor],
        bbox_preds: Sequence[Tensor],
        *,
        batch_img_metas: Sequence[dict],
        cfg: dict | None = None,
        rescale: bool = False,
        with_nms: bool = True,
        rois: Tensor | None = None,
    ) -> list[InstanceData]:
        """Turn the outputs of :meth:`forward` into detections.

        Args:
            cls_scores: ``[B, A * num_classes, H, W]`` logits for each level, with A anchors a cell.
            bbox_preds: ``[B, A * 5, H, W]`` deltas for each level.
            batch_img_metas: Each image's meta information, such as ``img_shape`` and
                ``scale_factor``.
            cfg: Replaces ``test_cfg``.
            rescale: Whether to give boxes in the pixels of the image before resizing.
            with_nms: Whether to apply NMS.
            rois: ``[B, N, 5]`` anchors. By default the anchor generator's.

        Returns:
            Each image's detections, the best first: ``bboxes``, a ``[K, 5]`` tensor in the coder's
            convention, ``scores`` and ``labels``.
        """
        postprocess = Postprocess.from_config(self.test_cfg if cfg is None else cfg)
        level_sizes = self._level_sizes(bbox_preds)
        results = []
        for scores, deltas, anchors, meta in zip(
            flatten_levels(cls_scores, self.cls_out_channels).sigmoid(),
            flatten_levels(bbox_preds, 5),
            self._anchors(bbox_preds, rois),
            batch_img_metas,
            strict=True,
        ):
            rows, labels = postprocess.candidates(scores, level_sizes)
            decoded = self.bbox_coder.decode(anchors[rows], deltas[rows], meta["img_shape"])
            regular = final_boxes(decoded, self.bbox_coder.angle_version, meta if rescale else None)
            results.append(postprocess.detections(regular, scores[rows, labels], labels, with_nms))
        return results

    def predict_dense(
        self, x: Sequence[Tensor], img_shape: tuple[int, int], rois: Tensor | None = None
    ) -> DensePrediction:
        """Give every anchor's box and scores, for ``mmext export``.

        Args:
            x: ``[B, C, H, W]`` for each level, as :meth:`forward` takes them.
            img_shape: The images' ``(H, W)``, which the centres are kept on.
            rois: ``[B, N, 5]`` anchors. By default the anchor generator's.

        Returns:
            The prediction before the score threshold and NMS.
        """
        logits, deltas = self(x)
        anchors = self._anchors(deltas, rois)
        return DensePrediction(
            get_box_tensor(self.bbox_coder.decode(anchors, flatten_levels(deltas, 5), img_shape)),
            flatten_levels(logits, self.cls_out_channels).sigmoid(),
            self._level_sizes(deltas),
            [stride for stride, _ in self.prior_generator.strides],
            self.bbox_coder.angle_version,
            error_scales=anchors[..., 2:4].amax(dim=-1),
        )

    def _level_sizes(self, maps: Sequence[Tensor]) -> list[int]:
        return [level.size(2) * level.size(3) * self.num_base_priors for level in maps]

    def _decode(self, anchors: Tensor, deltas: Tensor) -> Tensor:
        return get_box_tensor(self.bbox_coder.decode(anchors, deltas))

    def _box_branch(self, x: Tensor) -> Tensor:
        for conv in self.reg_convs:
            x = conv(x)
        return self.retina_reg(x)

    def _anchors(self, maps: Sequence[Tensor], rois: Tensor | None) -> Tensor:
        """Give the ``[B, N, 5]`` anchors of some output maps. The caller must not change them."""
        check_levels(self, maps)
        if rois is not None:
            return rois
        return self._anchor_cache.get(self.prior_generator, maps).expand(maps[0].size(0), -1, -1)

    def _usable(self, maps: Sequence[Tensor], anchors: Tensor, meta: dict) -> Tensor | None:
        """Mark those of an image's anchors that take part in training; ``None`` if all do."""
        usable = unpadded_anchors(self.prior_generator, maps, meta)
        border = self.train_cfg.get("allowed_border", -1)
        if border >= 0:
            boxes = RotatedBoxes(anchors, clone=False)
            inside = boxes.is_inside(meta["img_shape"], allowed_border=border)
            usable = inside if usable is None else usable & inside
        return usable

"""A light dense head for rotated boxes, whose scores learn how well its boxes fit."""

from collections.abc import Sequence

import torch
from mmcv.cnn import ConvModule
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.registry import MODELS as MMDET_MODELS
from mmdet.registry import TASK_UTILS
from mmengine.model import bias_init_with_prob, normal_init
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn import functional as F

from mmext import ops
from mmext.registry import MODELS
from mmext.structures.angles import CONVENTIONS
from mmext.utils import UserError
from mmext.utils.arguments import Arguments, check_keys

from ..constants import constant
from ..dense_prediction import DensePrediction
from ..losses.base import RotatedBoxLoss
from ..task_modules import RotatedAnchorGenerator
from .anchors import AnchorCache, check_levels, flatten_levels, unpadded_anchors
from .assignment import Candidates, find_interface, object_rows
from .box_loss import check_box_loss
from .ground_truth import checked_ground_truth
from .heading_code import HEADING_SIZE, face_front, side_logits
from .obb_code import CODE_SIZE, TURN, angle_vector, decode, encode_turn
from .postprocess import Postprocess, final_boxes

_BATCH_NORM = {"type": "BN"}
_PROB_IOU_LOSS = {"type": "mmext.ProbIoULoss", "loss_weight": 3.0}
# A trained cell's angle vector is about 1 long. Rounding turns one that is far shorter.
_DECIDED = 0.1


@MODELS.register_module()
class OBBHead(BaseDenseHead):
    """One box and the classes' scores for each cell of any number of levels.

    Each level has its own hidden convolutions, which scores and boxes share. The scores learn the
    assigner's soft targets by the quality focal loss (Li et al. 2020). Training never waits for a
    GPU.

    Args:
        num_classes: Classes, without the background.
        in_channels: Channels of each input level, and inside the head.
        strides: Pixels per cell, for each level.
        stacked_convs: Hidden 3x3 convolutions on each level.
        norm_cfg: Their normalisation.
        angle_version: The convention of the detections.
        cls_weight: A factor for ``loss_cls``.
        loss_bbox: A loss between rotated boxes. It gets each prediction turned to its object's
            angle, so that a box is not widened to make up for a wrong one.
        angle_weight: A factor for ``loss_angle``, the L1 loss that teaches the angle.
        heading: Whether to predict which side of a box is its front, or the labels of the classes
            that have one. The ground truth must then be ``HeadedBoxes``.
        heading_weight: A factor for ``loss_heading``, the cross entropy of the four sides.
        train_cfg: ``assigner``. One that does not read predictions gets square anchors, four
            strides wide, and its positives get the target 1.
        test_cfg: ``score_thr``, ``nms_pre``, ``nms_pre_by_anchor``, ``min_bbox_size``, ``nms`` and
            ``max_per_img``.
        init_cfg: MMEngine's initialisation config.
    """

    reg_decoded_bbox = True

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        *,
        strides: Sequence[int],
        stacked_convs: int = 1,
        norm_cfg: dict | None = _BATCH_NORM,
        angle_version: str = "le135",
        cls_weight: float = 2.0,
        loss_bbox: dict = _PROB_IOU_LOSS,
        angle_weight: float = 0.7,
        heading: bool | Sequence[int] = False,
        heading_weight: float = 1.0,
        train_cfg: dict | None = None,
        test_cfg: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        check = Arguments(self)
        self.num_classes = check.integer("num_classes", num_classes)
        self.angle_version = check.choice("angle_version", angle_version, *CONVENTIONS)
        self.cls_weight = check.number("cls_weight", cls_weight)
        self.angle_weight = check.number("angle_weight", angle_weight)
        self.heading_labels = _heading_labels(check, heading, num_classes)
        self.heading_weight = check.number("heading_weight", heading_weight)
        self.code_size = CODE_SIZE + (HEADING_SIZE if self.heading_labels else 0)
        self.loss_bbox = MMDET_MODELS.build(loss_bbox)
        if not isinstance(self.loss_bbox, RotatedBoxLoss):
            check_box_loss(self, weighted=True)
        self.train_cfg, self.test_cfg = train_cfg, test_cfg
        self.prior_generator = RotatedAnchorGenerator(strides, center_offset=0.5)
        if train_cfg is not None:
            check_keys(train_cfg, ("assigner",), "OBBHead's train_cfg", required=("assigner",))
            self.assigner = TASK_UTILS.build(train_cfg["assigner"])
            pairs = self.prior_generator.strides
            self._interface = find_interface(self.assigner, pairs, num_classes, "OBBHead")
        # A mistake here should show now, not when the first validation starts.
        Postprocess.from_config(test_cfg)
        self._anchor_cache = AnchorCache()

        depth = range(check.integer("stacked_convs", stacked_convs, 0))
        self.level_convs = nn.ModuleList(
            nn.Sequential(
                *(ConvModule(in_channels, in_channels, 3, 1, 1, norm_cfg=norm_cfg) for _ in depth)
            )
            for _ in strides
        )
        self.conv_cls = nn.Conv2d(in_channels, num_classes, 1)
        self.conv_reg = nn.Conv2d(in_channels, CODE_SIZE, 1)
        normal_init(self.conv_cls, std=0.01, bias=bias_init_with_prob(0.01))
        normal_init(self.conv_reg, std=0.01)
        # A layer of its own, so that a model without it can be fine-tuned into one with it.
        if self.heading_labels:
            self.conv_heading = nn.Conv2d(in_channels, HEADING_SIZE, 1)
            normal_init(self.conv_heading, std=0.01)

    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Run the layers.

        Args:
            x: ``[B, C, H, W]`` for each level.

        Returns:
            ``[B, num_classes, H, W]`` logits by level, and ``[B, 7, H, W]`` box codes by level.
            With a heading, each code has four numbers more.
        """
        check_levels(self, x)
        hidden = [convs(level) for convs, level in zip(self.level_convs, x, strict=True)]
        logits, codes = ([conv(one) for one in hidden] for conv in (self.conv_cls, self.conv_reg))
        if self.heading_labels:
            fronts = map(self.conv_heading, hidden)
            codes = [torch.cat(parts, dim=1) for parts in zip(codes, fronts, strict=True)]
        return logits, codes

    def anchors(self, maps: Sequence[Tensor]) -> Tensor:
        """Give the squares that the box codes refer to.

        Args:
            maps: ``[B, C, H, W]`` for each level.

        Returns:
            ``[N, 5]``, by level, row and column. The caller must not change them.
        """
        return self._anchor_cache.get(self.prior_generator, maps)

    def loss_by_feat(
        self,
        cls_scores: Sequence[Tensor],
        bbox_preds: Sequence[Tensor],
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData | None] | None = None,
    ) -> dict[str, Tensor]:
        """Compute the losses from the outputs of :meth:`forward`.

        Args:
            cls_scores: ``[B, num_classes, H, W]`` logits for each level.
            bbox_preds: ``[B, 7, H, W]`` box codes for each level.
            batch_gt_instances: Each image's ``bboxes``, ``[K, 5]``, and ``labels``, ``[K]``. An
                object without area is left out.
            batch_img_metas: Each image's meta information, such as ``pad_shape``.
            batch_gt_instances_ignore: Each image's ignored regions, if any. A cell in one is never
                background.

        Returns:
            ``loss_cls``, ``loss_bbox``, ``loss_angle`` and, with a heading, ``loss_heading``,
            divided by the sum of the soft targets.
        """
        if self.train_cfg is None:
            raise UserError("OBBHead cannot train without model.train_cfg.")
        objects, ignored = checked_ground_truth(
            batch_gt_instances,
            batch_gt_instances_ignore,
            batch_img_metas,
            self.num_classes,
            need_area=True,
        )
        logits = flatten_levels(cls_scores, self.num_classes)
        codes, anchors = flatten_levels(bbox_preds, self.code_size), self.anchors(bbox_preds)
        with torch.autocast(logits.device.type, enabled=False):
            match, quality = self._assign(
                bbox_preds, logits.detach(), codes.detach(), objects, batch_img_metas
            )
            counted = (match > 0) | ((match == 0) & ~_in_regions(anchors, ignored))

            # Row 0 stands for every cell that is not positive, whose quality is 0.
            rows = object_rows(match, objects)
            labels = torch.cat([rows.new_zeros(1), *(one.labels for one in objects)])[rows]
            boxes = torch.cat([codes.new_ones(1, 5), *(one.bboxes.to(codes) for one in objects)])
            total = quality.sum().clamp(min=1)

            targets = torch.zeros_like(logits).scatter_(2, labels[..., None], quality[..., None])
            entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
            focal = (entropy * (logits.sigmoid() - targets).square()).sum(dim=2)
            losses = {"loss_cls": (focal * counted).sum() * (self.cls_weight / total)}

            anchors = anchors.expand(len(codes), -1, -1)
            masks = isinstance(self.loss_bbox, RotatedBoxLoss)
            # Finding the positives waits for a GPU. But it spares a CPU work, and another kind of
            # loss takes only rows of pairs, with a weight for each number.
            if codes.is_cpu or not masks:
                found = rows.nonzero(as_tuple=True)
                anchors, codes, rows, quality = (x[found] for x in (anchors, codes, rows, quality))
                labels = labels[found]
            wanted = boxes[rows]
            turned = decode(anchors, codes, wanted[..., 4])
            weights = quality if masks else quality[:, None].expand_as(turned)
            losses["loss_bbox"] = (
                self.loss_bbox(turned, wanted, weights, avg_factor=total)
                if masks or len(turned)
                else turned.sum()
            )
            errors = (codes[..., TURN] - encode_turn(boxes)[rows]).abs().sum(dim=-1)
            losses["loss_angle"] = (errors * quality).sum() * (self.angle_weight / total)
            if self.heading_labels:
                # An object's front is the first side of its box.
                sides = side_logits(codes[..., CODE_SIZE:], wanted[..., 4])
                errors = -sides.log_softmax(-1)[..., 0]
                weights = quality * self._headed(labels)
                losses["loss_heading"] = (errors * weights).sum() * (self.heading_weight / total)
        return losses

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
    ) -> list[InstanceData]:
        """Turn the outputs of :meth:`forward` into detections.

        Args:
            cls_scores: ``[B, num_classes, H, W]`` logits for each level.
            bbox_preds: ``[B, 7, H, W]`` box codes for each level.
            batch_img_metas: Each image's meta information, such as ``scale_factor``.
            cfg: Replaces ``test_cfg``.
            rescale: Whether to give boxes in the pixels of the image before resizing.
            with_nms: Whether to apply NMS.

        Returns:
            Each image's detections, the best first: ``bboxes``, a ``[K, 5]`` tensor in the
            convention ``angle_version``, ``scores`` and ``labels``. With a heading, their meta
            information has ``heading_labels``, whose boxes are written as in ``HeadedBoxes``.
        """
        postprocess = Postprocess.from_config(self.test_cfg if cfg is None else cfg)
        level_sizes = [level.shape[2:].numel() for level in bbox_preds]
        anchors, results = self.anchors(bbox_preds), []
        for scores, codes, meta in zip(
            flatten_levels(cls_scores, self.num_classes).sigmoid(),
            flatten_levels(bbox_preds, self.code_size),
            batch_img_metas,
            strict=True,
        ):
            rows, labels = postprocess.candidates(scores, level_sizes)
            decoded, headed = decode(anchors[rows], codes[rows]), None
            if self.heading_labels:
                decoded, headed = face_front(decoded, codes[rows, CODE_SIZE:]), self._headed(labels)
            regular = final_boxes(decoded, self.angle_version, meta if rescale else None, headed)
            results.append(postprocess.detections(regular, scores[rows, labels], labels, with_nms))
            if self.heading_labels:
                results[-1].set_metainfo({"heading_labels": self.heading_labels})
        return results

    def predict_dense(self, x: Sequence[Tensor], img_shape: tuple[int, int]) -> DensePrediction:
        """Give every cell's box and scores, for ``mmext export``.

        Args:
            x: ``[B, C, H, W]`` for each level.
            img_shape: The images' ``(H, W)``. The boxes do not depend on it.

        Returns:
            The prediction before the score threshold and NMS.
        """
        logits, maps = self(x)
        anchors, codes = self.anchors(maps), flatten_levels(maps, self.code_size)
        boxes = decode(anchors, codes)
        if self.heading_labels:
            boxes = face_front(boxes, codes[..., CODE_SIZE:])
        certainty = (torch.stack(angle_vector(codes)).norm(dim=0) / _DECIDED).clamp(max=1)
        return DensePrediction(
            boxes,
            flatten_levels(logits, self.num_classes).sigmoid(),
            [level.size(2) * level.size(3) for level in maps],
            [stride for stride, _ in self.prior_generator.strides],
            self.angle_version,
            self.heading_labels,
            error_scales=boxes[..., 2:4].amax(dim=-1).maximum(anchors[:, 2]) / certainty,
        )

    def _headed(self, labels: Tensor) -> Tensor:
        flags = [label in self.heading_labels for label in range(self.num_classes)]
        return constant(flags, labels)[labels] > 0

    def _assign(
        self,
        maps: Sequence[Tensor],
        logits: Tensor,
        codes: Tensor,
        objects: Sequence[InstanceData],
        metas: Sequence[dict],
    ) -> tuple[Tensor, Tensor]:
        """Give the ``[B, N]`` matches and soft targets."""
        anchors, generator = self.anchors(maps), self.prior_generator
        levels = [level.shape[2:].numel() for level in maps], generator.strides
        boxes = decode(anchors, codes) if self._interface.predictions else None
        offered = Candidates(anchors.expand(len(codes), -1, -1), *levels, logits, boxes)
        usable = [unpadded_anchors(generator, maps, meta) for meta in metas]
        match, fit = self._interface.match(
            self.assigner, offered, objects, [None] * len(codes), usable
        )
        return match, (match > 0 if fit is None else fit).to(logits.dtype)


def _heading_labels(check: Arguments, heading: bool | Sequence[int], count: int) -> tuple[int, ...]:
    if isinstance(heading, bool):
        return tuple(range(count)) if heading else ()
    if not isinstance(heading, list | tuple) or any(one not in range(count) for one in heading):
        raise check.error("heading", f"True, False or a list of labels below {count}", heading)
    return tuple(sorted({int(label) for label in heading}))


def _in_regions(anchors: Tensor, regions: Sequence[InstanceData | None]) -> Tensor:
    """Mark the ``[B, N]`` cells that lie mostly in one of their image's regions."""
    cells = torch.cat([anchors[:, :2], anchors[:, 2:] / 4], dim=1)
    inside = cells.new_zeros(len(regions), len(cells), dtype=torch.bool)
    for image, one in enumerate(regions):
        if one is not None and len(one):
            inside[image] = ops.box_iou_rotated(cells, one.bboxes.to(cells), "iof").amax(1) > 0.5
    return inside

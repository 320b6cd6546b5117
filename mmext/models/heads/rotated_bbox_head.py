"""The second stage of Oriented R-CNN, which classifies and refines rotated RoIs."""

from typing import Any

import torch
from mmdet.models.losses import accuracy, weight_reduce_loss
from mmdet.models.roi_heads.bbox_heads import ConvFCBBoxHead
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from mmext.registry import MODELS
from mmext.utils import UserError

from ..task_modules.precision import to_float32
from .box_loss import check_box_loss
from .losses import is_cross_entropy, is_l1
from .postprocess import Postprocess, final_boxes


@MODELS.register_module()
class RotatedBBoxHead(ConvFCBBoxHead):
    """MMDetection's ``ConvFCBBoxHead`` for rotated RoIs. The layers and losses are its own.

    Detections are picked by the same ``test_cfg`` as S2ANet's. They are ``[K, 5]`` tensors in the
    coder's convention, the best first.

    Args:
        num_classes: Classes, without the background.
        in_channels: Channels of the RoI features.
        bbox_coder: Config of a ``DeltaXYWHTRBBoxCoder``.
        num_shared_fcs: Hidden linear layers before the two predictors.
        reg_class_agnostic: Whether all classes share a RoI's box.
        **kwargs: The other arguments of ``ConvFCBBoxHead``, such as ``fc_out_channels``,
            ``roi_feat_size``, ``loss_cls`` and ``loss_bbox``.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        *,
        bbox_coder: dict,
        num_shared_fcs: int = 2,
        reg_class_agnostic: bool = True,
        **kwargs: Any,
    ) -> None:
        if not (kwargs.get("with_cls", True) and kwargs.get("with_reg", True)):
            raise UserError("RotatedBBoxHead needs both predictors. Remove with_cls and with_reg.")
        # Without the scope, another package's default scope would not find the layer.
        kwargs.setdefault("cls_predictor_cfg", {"type": "mmdet.Linear"})
        kwargs.setdefault("reg_predictor_cfg", {"type": "mmdet.Linear"})
        super().__init__(
            num_classes=num_classes,
            in_channels=in_channels,
            bbox_coder=bbox_coder,
            num_shared_fcs=num_shared_fcs,
            reg_class_agnostic=reg_class_agnostic,
            predict_box_type="mmext_rbox",
            **kwargs,
        )
        if self.bbox_coder.encode_size != 5:
            raise UserError(
                f"RotatedBBoxHead needs a bbox_coder between rotated boxes, got "
                f"{type(self.bbox_coder).__name__}. Use mmext.DeltaXYWHTRBBoxCoder."
            )
        check_box_loss(self, weighted=True)

    def loss(
        self,
        cls_score: Tensor,
        bbox_pred: Tensor,
        rois: Tensor,
        labels: Tensor,
        label_weights: Tensor,
        bbox_targets: Tensor,
        bbox_weights: Tensor,
        reduction_override: str | None = None,
    ) -> dict[str, Tensor]:
        """Compute ``BBoxHead``'s losses for N sampled RoIs.

        With the cross entropy and an L1 or smooth L1 loss, the host does not wait for a GPU.

        Args:
            cls_score: ``[N, num_classes + 1]`` logits.
            bbox_pred: ``[N, 5]`` deltas, or ``[N, 5 * num_classes]`` without
                ``reg_class_agnostic``.
            rois: ``[N, 6]``, as ``(batch, cx, cy, w, h, angle)``.
            labels: ``[N]``, where ``num_classes`` is the background.
            label_weights: ``[N]``.
            bbox_targets: ``[N, 5]``.
            bbox_weights: ``[N, 5]``.
            reduction_override: Replaces the ``reduction`` of both losses.

        Returns:
            ``loss_cls``, ``acc`` and ``loss_bbox``.
        """
        plain = is_cross_entropy(self.loss_cls) and is_l1(self.loss_bbox)
        if not (plain and len(labels)) or reduction_override:
            targets = (labels, label_weights, bbox_targets, bbox_weights)
            return super().loss(cls_score, bbox_pred, rois, *targets, reduction_override)
        positive = ((labels >= 0) & (labels < self.num_classes)).unsqueeze(1)
        if not self.reg_class_agnostic:
            columns = labels.unsqueeze(1).where(positive, 0) * 5
            bbox_pred = bbox_pred.gather(1, columns + torch.arange(5, device=labels.device))
        # Unlike a product with 0, `where` lets no NaN through, in either pass.
        predicted = bbox_pred.where(positive, 0)
        if self.reg_decoded_bbox:
            predicted = get_box_tensor(self.bbox_coder.decode(rois[:, 1:], predicted))
        errors = self.loss_bbox(predicted, bbox_targets, reduction_override="none")
        weighed = (label_weights > 0).sum().clamp(min=1).to(label_weights.dtype)
        return {
            "loss_cls": self.loss_cls(cls_score, labels, label_weights, avg_factor=weighed),
            "acc": accuracy(cls_score, labels),
            "loss_bbox": weight_reduce_loss(
                errors.where(positive, 0), bbox_weights, avg_factor=len(labels)
            ),
        }

    def _get_targets_single(
        self, pos_priors: Tensor, neg_priors: Tensor, pos_gt_bboxes: Tensor, *args: Any, **kw: Any
    ) -> tuple[Tensor, ...]:
        # For an image without objects, MMDetection's sampler gives boxes of four columns.
        targets = to_float32(pos_gt_bboxes).reshape(-1, 5)
        return super()._get_targets_single(pos_priors, neg_priors, targets, *args, **kw)

    def _predict_by_feat_single(
        self,
        roi: Tensor,
        cls_score: Tensor,
        bbox_pred: Tensor,
        img_meta: dict,
        rescale: bool = False,
        rcnn_test_cfg: dict | None = None,
    ) -> InstanceData:
        postprocess = Postprocess.from_config(rcnn_test_cfg)
        logits = to_float32(cls_score)
        custom = self.custom_cls_channels
        scores = (self.loss_cls.get_activation(logits) if custom else logits.softmax(1))[:, :-1]
        rows, labels = postprocess.candidates(scores, [len(scores)])
        if self.reg_class_agnostic:
            deltas = bbox_pred[rows]
        else:
            deltas = bbox_pred.unflatten(1, (self.num_classes, 5))[rows, labels]
        decoded = self.bbox_coder.decode(roi[rows, 1:], deltas, img_meta["img_shape"])
        boxes = final_boxes(decoded, self.bbox_coder.angle_version, img_meta if rescale else None)
        return postprocess.detections(boxes, scores[rows, labels], labels)

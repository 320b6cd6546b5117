"""The second stage of Oriented R-CNN, which classifies and refines rotated RoIs."""

from typing import Any

from mmdet.models.roi_heads.bbox_heads import ConvFCBBoxHead
from mmengine.structures import InstanceData
from torch import Tensor

from mmext.registry import MODELS
from mmext.utils import UserError

from ..task_modules.precision import precise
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

    def _get_targets_single(
        self, pos_priors: Tensor, neg_priors: Tensor, pos_gt_bboxes: Tensor, *args: Any, **kw: Any
    ) -> tuple[Tensor, ...]:
        # For an image without objects, MMDetection's sampler gives boxes of four columns.
        targets = precise(pos_gt_bboxes).reshape(-1, 5)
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
        logits = precise(cls_score)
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

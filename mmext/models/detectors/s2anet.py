"""S2ANet (Align Deep Features for Oriented Object Detection, Han et al. 2021)."""

from collections.abc import Sequence
from typing import Any

from mmdet.models.detectors import BaseDetector
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import MODELS as MMDET_MODELS
from mmdet.structures import DetDataSample
from mmengine.model import ModuleList
from torch import Tensor

from mmext.registry import MODELS
from mmext.utils import UserError

from ..settings import check_keys


@MODELS.register_module()
class S2ANet(BaseDetector):
    """A one-stage oriented detector that aligns its features with a first guess at each box.

    Arguments, parameter names and loss names are those of MMRotate's S2ANet, which is its
    ``RefineSingleStageDetector``.

    Args:
        backbone: Config of the backbone.
        neck: Config of the neck, if any.
        bbox_head_init: Config of an ``S2AHead`` with one anchor a cell.
        bbox_head_refine: Config of an ``S2ARefineHead``, or a list of them for a cascade. The last
            one's boxes are the detections.
        train_cfg: ``init`` is the first head's ``train_cfg``, and ``refine`` that of all refine
            heads or a list with one for each. ``stage_loss_weights`` scales each refine head's
            losses, by 1 if it is left out.
        test_cfg: The last head's ``test_cfg``.
        data_preprocessor: Config of the data preprocessor.
        init_cfg: MMEngine's initialisation config.
    """

    def __init__(
        self,
        backbone: dict,
        neck: dict | None = None,
        *,
        bbox_head_init: dict,
        bbox_head_refine: dict | Sequence[dict],
        train_cfg: dict | None = None,
        test_cfg: dict | None = None,
        data_preprocessor: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(data_preprocessor=data_preprocessor, init_cfg=init_cfg)
        heads = [bbox_head_refine] if isinstance(bbox_head_refine, dict) else bbox_head_refine
        if not heads:
            raise UserError("S2ANet: bbox_head_refine needs at least one S2ARefineHead.")
        if train_cfg is not None:
            known = ("init", "refine", "stage_loss_weights")
            check_keys(train_cfg, known, "S2ANet's train_cfg", required=("init", "refine"))
        self.train_cfg = train_cfg
        self.test_cfg = test_cfg
        training = train_cfg or {}
        head_training = _per_stage(training.get("refine"), len(heads), "refine")
        self.stage_loss_weights = _per_stage(
            training.get("stage_loss_weights", 1.0), len(heads), "stage_loss_weights"
        )

        self.backbone = MMDET_MODELS.build(backbone)
        self.neck = None if neck is None else MMDET_MODELS.build(neck)
        self.bbox_head_init = MMDET_MODELS.build(
            {**bbox_head_init, "train_cfg": training.get("init")}
        )
        self.bbox_head_refine = ModuleList(
            MMDET_MODELS.build({**head, "train_cfg": settings, "test_cfg": test_cfg})
            for head, settings in zip(heads, head_training, strict=True)
        )
        self._check_heads_agree()

    def extract_feat(self, batch_inputs: Tensor) -> Sequence[Tensor]:
        """Turn ``[B, C, H, W]`` images into a feature map for each level."""
        x = self.backbone(batch_inputs)
        return x if self.neck is None else self.neck(x)

    def loss(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]
    ) -> dict[str, Tensor]:
        """Give ``loss_{cls,bbox}_init``, and ``loss_{cls,bbox}_refine_<i>`` for each refine head.

        ``gt_instances.bboxes`` are ``RotatedBoxes`` or ``[K, 5]`` tensors, in any angle range.
        """
        objects, ignored, metas = unpack_gt_instances(batch_data_samples)
        x = self.extract_feat(batch_inputs)
        head, rois = self.bbox_head_init, None
        scores, deltas = head(x)
        stage_losses = head.loss_by_feat(scores, deltas, objects, metas, ignored)
        losses = {f"{name}_init": value for name, value in stage_losses.items()}
        for stage, weight in enumerate(self.stage_loss_weights):
            rois = head.refine_bboxes(deltas, rois)
            head = self.bbox_head_refine[stage]
            scores, deltas = head(head.feature_refine(x, rois))
            stage_losses = head.loss_by_feat(scores, deltas, objects, metas, ignored, rois)
            for name, value in stage_losses.items():
                losses[f"{name}_refine_{stage}"] = value * weight
        return losses

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        """Add ``pred_instances`` to each sample: ``[K, 5]`` ``bboxes``, ``scores`` and ``labels``.

        With ``rescale`` the boxes are in the pixels of the image before resizing.
        """
        scores, deltas, rois = self._last_stage(batch_inputs)
        metas = [sample.metainfo for sample in batch_data_samples]
        detections = self.bbox_head_refine[-1].predict_by_feat(
            scores, deltas, batch_img_metas=metas, rescale=rescale, rois=rois
        )
        return self.add_pred_to_datasample(batch_data_samples, detections)

    def _forward(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample] | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Give the last head's logits and deltas for each level."""
        return self._last_stage(batch_inputs)[:2]

    def _last_stage(self, batch_inputs: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Give the last head's logits, deltas and anchors. Earlier heads' scores are not needed."""
        x = self.extract_feat(batch_inputs)
        rois = self.bbox_head_init.refine_bboxes(self.bbox_head_init.regress(x))
        *middle, last = self.bbox_head_refine
        for head in middle:
            rois = head.refine_bboxes(head.regress(head.feature_refine(x, rois)), rois)
        scores, deltas = last(last.feature_refine(x, rois))
        return scores, deltas, rois

    def _check_heads_agree(self) -> None:
        first = self.bbox_head_init
        if first.num_base_priors != 1:
            raise UserError(
                f"S2ANet aligns each cell with one box, but bbox_head_init has "
                f"{first.num_base_priors} anchors a cell. Give it one scale and one ratio."
            )
        for head in self.bbox_head_refine:
            if head.num_classes != first.num_classes:
                raise UserError(
                    f"S2ANet: bbox_head_init has num_classes={first.num_classes} but "
                    f"bbox_head_refine has {head.num_classes}. Set the same number in both."
                )
            if head.prior_generator.strides != first.prior_generator.strides:
                raise UserError(
                    f"S2ANet: bbox_head_refine.frm_cfg.strides is "
                    f"{head.feat_refine_module.strides}, which differs from "
                    "bbox_head_init.anchor_generator.strides. Set the same strides in both."
                )


def _per_stage(value: Any, stages: int, name: str) -> list[Any]:
    if not isinstance(value, Sequence):
        return [value] * stages
    if len(value) != stages:
        raise UserError(
            f"S2ANet: train_cfg.{name} must have an entry for each of the {stages} refine heads, "
            f"got {len(value)}."
        )
    return list(value)

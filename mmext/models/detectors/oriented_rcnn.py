"""Oriented R-CNN (Oriented R-CNN for Object Detection, Xie et al. 2021)."""

from mmdet.models.detectors import TwoStageDetector
from mmdet.models.task_modules import BboxOverlaps2D
from mmdet.models.utils import unpack_gt_instances
from mmdet.structures import DetDataSample
from mmengine import ConfigDict
from torch import Tensor

from mmext.registry import MODELS
from mmext.utils import UserError
from mmext.utils.arguments import check_keys

from ..heads.ground_truth import checked_ground_truth
from ..heads.oriented_rpn_head import check_proposal_settings
from ..heads.postprocess import Postprocess
from .base import BaseOrientedDetector


@MODELS.register_module()
class OrientedRCNN(BaseOrientedDetector, TwoStageDetector):
    """MMDetection's two-stage detector, with rotated proposals, RoIs and detections.

    It adds the checks that its parts lack: MMDetection reads five columns as a horizontal box and a
    score, and would silently train on that. It refuses a checkpoint that has little in common
    with it.

    Args:
        backbone: Config of the backbone.
        neck: Config of the neck, if any.
        rpn_head: Config of an ``OrientedRPNHead``.
        roi_head: Config of a ``StandardRoIHead`` with a ``RotatedBBoxHead``, and an
            ``ORRoIExtractor`` or a rotated ``RoIExtractor``.
        train_cfg: ``rpn`` and ``rcnn`` for the two stages, and optionally ``rpn_proposal``, which
            stands in for ``test_cfg.rpn`` in training.
        test_cfg: ``rpn`` picks the proposals and ``rcnn`` the detections.
        data_preprocessor: Config of the data preprocessor.
        init_cfg: MMEngine's initialisation config.
        winograd: Whether a CPU takes channels-last maps through mmext's layer kernels, of which
            Winograd's method is the chief. By default it does where they are known to be faster.
    """

    def __init__(
        self,
        backbone: dict,
        neck: dict | None = None,
        *,
        rpn_head: dict,
        roi_head: dict,
        train_cfg: dict | None = None,
        test_cfg: dict,
        data_preprocessor: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
        winograd: bool | None = None,
    ) -> None:
        _check_settings(train_cfg, test_cfg)
        super().__init__(
            backbone,
            neck,
            rpn_head=ConfigDict(rpn_head),
            roi_head=ConfigDict(roi_head),
            train_cfg=None if train_cfg is None else ConfigDict(train_cfg),
            test_cfg=ConfigDict(test_cfg),
            data_preprocessor=data_preprocessor,
            init_cfg=init_cfg,
        )
        self._finish_building(winograd)
        self._check_roi_features_fit()
        if train_cfg is not None:
            _check_assigner(self.rpn_head.assigner, "rpn", "RBbox2HBboxOverlaps2D")
            _check_assigner(self.roi_head.bbox_assigner, "rcnn", "RBboxOverlaps2D")

    def loss(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]
    ) -> dict[str, Tensor | list[Tensor]]:
        """Compute the losses of both stages. An object without area is left out.

        Args:
            batch_inputs: ``[B, C, H, W]`` preprocessed images.
            batch_data_samples: Each image's sample. ``gt_instances.bboxes`` are ``RotatedBoxes`` or
                ``[K, 5]`` tensors, in any angle range.

        Returns:
            ``loss_rpn_cls``, ``loss_rpn_bbox``, ``loss_cls``, ``loss_bbox`` and ``acc``.
        """
        if self.train_cfg is None:
            raise UserError("OrientedRCNN cannot train without model.train_cfg.")
        return super().loss(batch_inputs, self._checked(batch_data_samples))

    def _checked(self, samples: list[DetDataSample]) -> list[DetDataSample]:
        objects, ignored, metas = unpack_gt_instances(samples)
        classes = self.roi_head.bbox_head.num_classes
        # The sampler makes every object a RoI, and deltas from a side of 0 are not finite.
        objects, ignored = checked_ground_truth(objects, ignored, metas, classes, need_area=True)
        checked = []
        for meta, instances, regions in zip(metas, objects, ignored, strict=True):
            checked.append(DetDataSample(metainfo=meta, gt_instances=instances))
            if regions is not None:
                checked[-1].ignored_instances = regions
        return checked

    def _check_roi_features_fit(self) -> None:
        extractor, head = self.roi_head.bbox_roi_extractor, self.roi_head.bbox_head
        given = [extractor.out_channels, *extractor.roi_layers[0].output_size]
        wanted = [head.in_channels, *head.roi_feat_size]
        if given != wanted and not self.roi_head.with_shared_head:
            raise UserError(
                f"OrientedRCNN: bbox_roi_extractor gives features of shape {given}, but bbox_head "
                f"takes {wanted}. Set its in_channels and roi_feat_size to the extractor's "
                "out_channels and output_size."
            )


def _check_settings(train_cfg: dict | None, test_cfg: dict) -> None:
    stages = ("rpn", "rcnn")
    check_keys(test_cfg or {}, stages, "OrientedRCNN's test_cfg", required=stages)
    check_proposal_settings(test_cfg["rpn"], "test_cfg.rpn")
    Postprocess.from_config(test_cfg["rcnn"])
    if train_cfg is None:
        return
    check_keys(train_cfg, (*stages, "rpn_proposal"), "OrientedRCNN's train_cfg", required=stages)
    if "rpn_proposal" in train_cfg:
        check_proposal_settings(train_cfg["rpn_proposal"], "train_cfg.rpn_proposal")
    for stage, needed in (
        ("rpn", ("assigner", "pos_weight", "allowed_border")),
        ("rcnn", ("assigner", "pos_weight", "sampler")),
    ):
        known = sorted({*needed, "sampler", "debug"})
        check_keys(train_cfg[stage], known, f"train_cfg.{stage}", required=needed)


def _check_assigner(assigner: object, stage: str, calculator: str) -> None:
    if type(getattr(assigner, "iou_calculator", None)) is BboxOverlaps2D:
        raise UserError(
            f"OrientedRCNN: train_cfg.{stage}.assigner would read rotated boxes as horizontal "
            f"ones. Give it iou_calculator=dict(type='mmext.{calculator}')."
        )

"""S2ANet (Align Deep Features for Oriented Object Detection, Han et al. 2021)."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import MODELS as MMDET_MODELS
from mmdet.structures import DetDataSample
from mmengine.model import ModuleList
from torch import Tensor

from mmext.registry import MODELS
from mmext.utils import UserError
from mmext.utils.arguments import check_keys

from ..dense_prediction import DensePrediction
from .base import BaseOrientedDetector
from .s2anet_checkpoints import box_settings, is_0x_name, name_from_0x, names_in_0x

_ANCHOR_ANGLE = (0, "anchor_generator.angle_version")
_SETTINGS_0X = {_ANCHOR_ANGLE: None, (1, "frm_cfg.share_weights"): False}


@MODELS.register_module()
class S2ANet(BaseOrientedDetector):
    """A one-stage oriented detector that aligns its features with a first guess at each box.

    Arguments, parameter names and loss names are those of MMRotate's S2ANet, which is its
    ``RefineSingleStageDetector``. It also loads tensors under the names of MMRotate 0.x. However it
    is loaded, it refuses a checkpoint that has little in common with it.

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
        winograd: Whether a CPU takes channels-last maps through mmext's layer kernels, of which
            Winograd's method is the chief. By default it does where they are known to be faster.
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
        winograd: bool | None = None,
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
        self._finish_building(winograd)
        self._refine_is_list = not isinstance(bbox_head_refine, dict)
        self._box_settings = box_settings(
            {"bbox_head_init": bbox_head_init, "bbox_head_refine": heads}
        )

    def loss(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]
    ) -> dict[str, Tensor]:
        """Compute the losses of all heads.

        Args:
            batch_inputs: ``[B, C, H, W]`` preprocessed images.
            batch_data_samples: Each image's sample. ``gt_instances.bboxes`` are ``RotatedBoxes`` or
                ``[K, 5]`` tensors, in any angle range.

        Returns:
            ``loss_cls_init`` and ``loss_bbox_init``, and ``loss_cls_refine_0``,
            ``loss_bbox_refine_0`` and so on for each refine head.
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
        """Detect objects.

        Args:
            batch_inputs: ``[B, C, H, W]`` preprocessed images.
            batch_data_samples: Each image's meta information and, for training, its
                ``gt_instances``.
            rescale: Whether to give boxes in the pixels of the image before resizing.

        Returns:
            The samples, each with ``pred_instances``: ``[K, 5]`` ``bboxes``, ``scores`` and
            ``labels``.
        """
        scores, deltas, rois = self.last_stage(batch_inputs)
        metas = [sample.metainfo for sample in batch_data_samples]
        detections = self.bbox_head_refine[-1].predict_by_feat(
            scores, deltas, batch_img_metas=metas, rescale=rescale, rois=rois[-1]
        )
        return self.add_pred_to_datasample(batch_data_samples, detections)

    def last_stage(self, batch_inputs: Tensor) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Run the network up to the last head's outputs, skipping the scores of earlier heads.

        Args:
            batch_inputs: ``[B, C, H, W]`` preprocessed images.

        Returns:
            The last head's ``[B, num_classes, H, W]`` logits by level, its ``[B, 5, H, W]`` deltas
            by level, and each refine head's ``[B, N, 5]`` anchors.
        """
        x, rois = self._aligned_features(batch_inputs)
        scores, deltas = self.bbox_head_refine[-1](x)
        return scores, deltas, rois

    def predict_dense(self, batch_inputs: Tensor, img_shape: tuple[int, int]) -> DensePrediction:
        """Give the last head's box and scores for every cell, for ``mmext export``.

        Args:
            batch_inputs: ``[B, C, H, W]`` preprocessed images.
            img_shape: Their ``(H, W)`` before padding.

        Returns:
            The prediction before the score threshold and NMS.
        """
        x, rois = self._aligned_features(batch_inputs)
        return self.bbox_head_refine[-1].predict_dense(x, img_shape, rois[-1])

    def options_to_match(self, trained_as: Mapping[str, Any]) -> list[str]:
        """Find the settings to change before this model can use another S2ANet's weights.

        Args:
            trained_as: That model's config, from mmext or either release of MMRotate.

        Returns:
            The ``--cfg-options`` to pass. Settings that show in the tensors' shapes are left out.
        """
        return self._options_for(box_settings(trained_as))

    def state_dict_for_mmrotate0(self) -> dict[str, Tensor]:
        """Convert the weights for MMRotate 0.x.

        Returns:
            The tensors under that release's names.
        """
        if len(self.bbox_head_refine) > 1 or self._box_settings[_ANCHOR_ANGLE] is not None:
            raise UserError(
                "MMRotate 0.x has one refine head and anchors at the angle 0, so it cannot run "
                "this model. Train with one refine head and anchor_generator.angle_version=None."
            )
        levels = self.bbox_head_init.prior_generator.num_levels
        tensors = self.state_dict().items()
        return {old: tensor for name, tensor in tensors for old in names_in_0x(name, levels)}

    def _aligned_features(self, batch_inputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Give the last head's input, and each refine head's anchors."""
        x = self.extract_feat(batch_inputs)
        rois = [self.bbox_head_init.refine_bboxes(self.bbox_head_init.regress(x))]
        *middle, last = self.bbox_head_refine
        for head in middle:
            deltas = head.regress(head.feature_refine(x, rois[-1]))
            rois.append(head.refine_bboxes(deltas, rois[-1]))
        return last.feature_refine(x, rois[-1]), rois

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Both torch and MMEngine pass a copy, and hand the children their parts of it afterwards.
        names = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        old_names = [name for name in names if is_0x_name(name)]
        if old_names and (options := self._options_for(_SETTINGS_0X)):
            raise UserError(
                "The checkpoint is from MMRotate 0.x, whose anchors have the angle 0 and whose "
                "levels each have their own AlignConv. Start from the config "
                f"s2anet/s2anet_r50_dota_mmrotate0.py, or pass --cfg-options {' '.join(options)}"
            )
        for name in old_names:
            state_dict[prefix + name_from_0x(name)] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _options_for(self, wanted: Mapping[tuple[int, str], Any]) -> list[str]:
        options = []
        for (place, name), value in wanted.items():
            if self._box_settings.get((place, name), value) != value:
                index = f".{place - 1}" if self._refine_is_list else ""
                head = f"bbox_head_refine{index}" if place else "bbox_head_init"
                options.append(shlex.quote(f"model.{head}.{name}={value}".replace(" ", "")))
        return options

    def _forward(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample] | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Give the last head's logits and deltas for each level."""
        return self.last_stage(batch_inputs)[:2]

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

"""The first stage of Oriented R-CNN, which turns horizontal anchors into rotated proposals."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmdet.models.dense_heads import RPNHead
from mmdet.structures.bbox import convert_box_type
from mmengine.structures import InstanceData
from torch import Tensor

from mmext import ops
from mmext.registry import MODELS
from mmext.structures import RotatedBoxes
from mmext.utils import UserError

from ..settings import check_keys
from ..task_modules.precision import precise
from .postprocess import final_boxes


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

    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Give each level's ``[B, A, H, W]`` logits and ``[B, A * 6, H, W]`` deltas."""
        if len(x) != self.prior_generator.num_levels:
            raise UserError(
                f"OrientedRPNHead has {self.prior_generator.num_levels} strides but got "
                f"{len(x)} feature levels. Give it a stride for each of the neck's num_outs."
            )
        scores, deltas = super().forward(x)
        # MMDetection makes the anchors in the type of the scores, which autocast would lower.
        return [precise(level) for level in scores], [precise(level) for level in deltas]

    def _bbox_post_process(
        self,
        results: InstanceData,
        cfg: Mapping[str, Any],
        rescale: bool = False,
        with_nms: bool = True,
        img_meta: dict | None = None,
    ) -> InstanceData:
        convention = self.bbox_coder.angle_version
        boxes = final_boxes(results.bboxes, convention, img_meta if rescale else None)
        keep = (boxes[:, 2:4] > cfg.get("min_bbox_size", 0)).all(dim=1).nonzero().squeeze(1)
        if with_nms:
            rivals = boxes[keep]
            if cfg["nms"].get("type") != "nms_rotated":
                rivals = convert_box_type(rivals, src_type=RotatedBoxes, dst_type="hbox")
            levels = results.level_ids[keep]
            kept = ops.batched_nms(rivals, results.scores[keep], levels, cfg["nms"])[1]
            most = cfg.get("max_per_img", -1)
            keep = keep[kept[:most] if most > 0 else kept]
        return InstanceData(
            bboxes=boxes[keep], scores=results.scores[keep], labels=keep.new_zeros(len(keep))
        )


def check_proposal_settings(settings: Mapping[str, Any], name: str) -> None:
    """Refuse a dict that :class:`OrientedRPNHead` could not pick proposals by."""
    check_keys(settings, ("nms_pre", "min_bbox_size", "nms", "max_per_img"), name, ("nms",))
    check_keys(settings["nms"], ("type", "iou_threshold"), f"{name}.nms", ("iou_threshold",))
    kind = settings["nms"].get("type", "nms")
    if kind not in ("nms", "nms_rotated"):
        raise UserError(f"{name}.nms.type must be 'nms' or 'nms_rotated', got {kind!r}.")

"""The steps from a head's scores and boxes to one image's detections."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmdet.structures.bbox import BaseBoxes, get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from mmext import ops
from mmext.structures import RotatedBoxes, regularize_boxes
from mmext.structures.heading import regularize_headless
from mmext.utils import UserError
from mmext.utils.arguments import check_keys


@dataclass(frozen=True)
class Postprocess:
    """A checked ``test_cfg``.

    Attributes:
        score_thr: A candidate's score must be above this.
        nms_pre: The most candidates from one level; no limit unless positive.
        min_bbox_size: Both sides must be longer than this, in pixels.
        iou_threshold: NMS drops a box that overlaps a better one by more than this.
        class_agnostic: Whether boxes of different classes compete in NMS.
        max_per_img: The most detections; no limit unless positive.
        nms_pre_by_anchor: Whether ``nms_pre`` counts anchors, ranked by their best score, as in
            MMRotate 0.x. Otherwise it counts pairs of an anchor and a class.
    """

    score_thr: float = 0.05
    nms_pre: int = 2000
    min_bbox_size: float = 0
    iou_threshold: float = 0.1
    class_agnostic: bool = False
    max_per_img: int = 2000
    nms_pre_by_anchor: bool = False

    @classmethod
    def from_config(cls, test_cfg: Mapping[str, Any] | None) -> "Postprocess":
        """Read MMDetection's form, in which the NMS settings are in the dict ``nms``."""
        settings = dict(test_cfg or {})
        known = ("score_thr", "nms_pre", "nms_pre_by_anchor", "min_bbox_size", "nms", "max_per_img")
        check_keys(settings, known, "test_cfg")
        nms = dict(settings.pop("nms", {}))
        kind = nms.pop("type", "nms_rotated")
        if kind != "nms_rotated":
            raise UserError(f"test_cfg.nms.type must be 'nms_rotated', got {kind!r}.")
        check_keys(nms, ("iou_threshold", "class_agnostic"), "test_cfg.nms")
        return cls(**settings, **nms)

    def candidates(self, scores: Tensor, level_sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Pick from ``[N, C]`` scores the ``[K]`` anchors and ``[K]`` labels worth decoding.

        ``level_sizes`` tells how many of the N anchors each level has.
        """
        if self.nms_pre_by_anchor:
            rows = self._best(scores.amax(dim=1, keepdim=True), level_sizes)[0]
            places, labels = (scores[rows] > self.score_thr).nonzero().unbind(1)
            return rows[places], labels
        return self._best(scores, level_sizes)

    def _best(self, scores: Tensor, level_sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
        classes = scores.size(1)
        scores = scores.flatten()
        picked = (scores > self.score_thr).nonzero().squeeze(1)
        if 0 < self.nms_pre < len(picked):
            ends = picked.new_tensor(list(itertools.accumulate(level_sizes[:-1]))) * classes
            levels = picked.tensor_split(torch.searchsorted(picked, ends).tolist())
            picked = torch.cat(
                [level[scores[level].topk(min(self.nms_pre, len(level)))[1]] for level in levels]
            )
        return picked // classes, picked % classes

    def detections(
        self, boxes: Tensor, scores: Tensor, labels: Tensor, with_nms: bool = True
    ) -> InstanceData:
        """Drop small and duplicate ones of ``[K, 5]`` boxes. After NMS the best comes first."""
        keep = (boxes[:, 2:4] > self.min_bbox_size).all(dim=1).nonzero().squeeze(1)
        if with_nms:
            groups = None if self.class_agnostic else labels[keep]
            kept = ops.nms_rotated(boxes[keep], scores[keep], self.iou_threshold, labels=groups)[1]
            keep = keep[kept[: self.max_per_img] if self.max_per_img > 0 else kept]
        return InstanceData(bboxes=boxes[keep], scores=scores[keep], labels=labels[keep])


def final_boxes(
    decoded: Tensor | BaseBoxes,
    convention: str,
    img_meta: dict | None,
    headed: Tensor | None = None,
) -> Tensor:
    """Write ``[K, 5]`` boxes in a convention; with ``img_meta``, in the original image's pixels.

    Those in the mask ``headed`` keep their front instead.
    """
    boxes = RotatedBoxes(get_box_tensor(decoded))
    # A pipeline that does not resize records no factor.
    factor = (img_meta or {}).get("scale_factor")
    if factor is not None:
        boxes.rescale_((1 / factor[0], 1 / factor[1]))
    if headed is not None:
        return regularize_headless(boxes.tensor, convention, headed)
    return regularize_boxes(boxes.tensor, convention)

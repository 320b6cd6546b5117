"""MMDetection's assignment by the greatest IoU, without the whole IoU matrix."""

from typing import Any, TypeAlias

import torch
from mmdet.models.task_modules import AssignResult, assigners
from mmdet.models.task_modules.assigners.max_iou_assigner import perm_repeat_bboxes
from mmdet.structures.bbox import BaseBoxes
from mmengine.structures import InstanceData
from torch import Tensor

from mmext.registry import TASK_UTILS

Boxes: TypeAlias = Tensor | BaseBoxes

# The IoUs that exist at one time, or one box's if those are more: 8 MB.
_MAX_PAIRS = 2**21


@TASK_UTILS.register_module()
class MaxIoUAssigner(assigners.MaxIoUAssigner):
    """MMDetection's ``MaxIoUAssigner``, with the same arguments and results, ties included.

    It takes the objects a block at a time and keeps only each anchor's best match. So its memory
    does not grow as objects times anchors, and it has no Python loop over single objects.
    """

    def assign(
        self,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        gt_instances_ignore: InstanceData | None = None,
        **kwargs: Any,
    ) -> AssignResult:
        """Match ``pred_instances.priors`` to ``gt_instances``, numbered from 1.

        The match of background is 0, and that of an anchor to leave out is -1.
        """
        anchors, objects, labels = pred_instances.priors, gt_instances.bboxes, gt_instances.labels
        if not (len(anchors) and len(objects)):
            return super().assign(pred_instances, gt_instances, gt_instances_ignore, **kwargs)
        device = anchors.device
        if 0 < self.gpu_assign_thr < len(objects):
            anchors, objects = anchors.cpu(), objects.cpu()
        if self.perm_repeat_gt_cfg is not None:
            objects = perm_repeat_bboxes(objects, self.iou_calculator, self.perm_repeat_gt_cfg)
        ignored = self._ignored_anchors(anchors, gt_instances_ignore)
        best, match = (part.to(device) for part in self._match(objects, anchors, ignored))
        # As in MMDetection, a threshold of any other type makes no background.
        if isinstance(self.neg_iou_thr, (float, tuple)):
            limits = self.neg_iou_thr
            low, high = limits if isinstance(limits, tuple) else (0, limits)
            match.masked_fill_((match < 0) & (best >= low) & (best < high), 0)
        matched_labels = labels.long()[(match - 1).clamp_(min=0)].masked_fill_(match <= 0, -1)
        return AssignResult(len(objects), match, best, matched_labels)

    def _match(
        self, objects: Boxes, anchors: Boxes, ignored: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Give each anchor's greatest IoU, and its object's number if it is positive, else -1."""
        nearest = torch.full((len(anchors),), -1, device=anchors.device)
        claimed = nearest.clone()
        best = None
        for rows in _blocks(objects, anchors):
            ious = self.iou_calculator(objects[rows], anchors).detach()
            if ignored is not None:
                ious.index_fill_(1, ignored, -1)
            # A maximum is many times as fast without its place, which few anchors need.
            here = ious.amax(dim=0)
            leading = here >= self.pos_iou_thr
            if best is not None:
                # Of equally near objects the first wins.
                leading &= here > best
            best = here if best is None else torch.maximum(best, here)
            columns = leading.nonzero().squeeze(1)
            nearest[columns] = ious[:, columns].argmax(dim=0) + rows.start + 1
            if self.match_low_quality:
                claimants, columns = self._claims(ious)
                # Of objects that claim one anchor the last wins.
                claimed.scatter_reduce_(0, columns, claimants + rows.start + 1, "amax")
        assert best is not None
        return best, claimed.where(claimed > 0, nearest.where(best >= self.pos_iou_thr, -1))

    def _claims(self, ious: Tensor) -> tuple[Tensor, ...]:
        """Give the rows and columns of each object's best anchors, if they are good enough."""
        if self.gt_max_assign_all:
            top = ious.amax(dim=1, keepdim=True)
            return (ious == top.where(top >= self.min_pos_iou, torch.nan)).nonzero(as_tuple=True)
        top, columns = ious.max(dim=1)
        rows = (top >= self.min_pos_iou).nonzero().squeeze(1)
        return rows, columns[rows]

    def _ignored_anchors(self, anchors: Boxes, instances: InstanceData | None) -> Tensor | None:
        """Give the indices of the anchors that overlap an ignored region too much."""
        if self.ignore_iof_thr <= 0 or instances is None or not len(instances.bboxes):
            return None
        regions, overlap = instances.bboxes.to(anchors.device), self.iou_calculator
        covered = torch.zeros(len(anchors), dtype=torch.bool, device=anchors.device)
        if self.ignore_wrt_candidates:
            for rows in _blocks(anchors, regions):
                shares = overlap(anchors[rows], regions, mode="iof")
                covered[rows] = shares.amax(dim=1) > self.ignore_iof_thr
        else:
            for rows in _blocks(regions, anchors):
                shares = overlap(regions[rows], anchors, mode="iof")
                covered |= shares.amax(dim=0) > self.ignore_iof_thr
        return covered.nonzero().squeeze(1)


def _blocks(rows: Boxes, columns: Boxes) -> list[slice]:
    step = max(_MAX_PAIRS // len(columns), 1)
    return [slice(start, start + step) for start in range(0, len(rows), step)]

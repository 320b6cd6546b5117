"""MMDetection's assignment by the greatest IoU, without the whole IoU matrix."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from mmdet.models.task_modules import AssignResult, BboxOverlaps2D, assigners
from mmdet.models.task_modules.assigners.max_iou_assigner import perm_repeat_bboxes
from mmdet.structures.bbox import BaseBoxes, get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from mmext import ops
from mmext.registry import TASK_UTILS

from .iou_calculator import RBbox2HBboxOverlaps2D, RBboxOverlaps2D, as_horizontal, as_rotated
from .precision import to_float32

Boxes: TypeAlias = Tensor | BaseBoxes

# Where a calculator is called, the IoUs that exist at one time, or one box's if those are more.
_MAX_PAIRS = 2**21


@TASK_UTILS.register_module()
class MaxIoUAssigner(assigners.MaxIoUAssigner):
    """MMDetection's ``MaxIoUAssigner``, with the same arguments and results, ties included.

    Its memory does not grow as objects times anchors, and it never makes the host wait for a GPU.
    With mmext's IoU calculators and MMDetection's own, it is :func:`mmext.ops.max_iou_assign`.
    Any other calculator is called for a block of objects at a time. Only then is there anything
    for ``gpu_assign_thr`` to move to the CPU.
    """

    def assign(
        self,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        gt_instances_ignore: InstanceData | None = None,
        **kwargs: Any,
    ) -> AssignResult:
        """Match one image's anchors to its objects.

        Args:
            pred_instances: The anchors in ``priors``, ``[N, 4]`` or ``[N, 5]``.
            gt_instances: The objects' ``bboxes`` and ``labels``.
            gt_instances_ignore: The ``bboxes`` of ignored regions, if any.
            **kwargs: Unused, as in MMDetection.

        Returns:
            For each anchor, ``gt_inds`` holds its object's number, counted from 1, or 0 for
            background, or -1 for an anchor to ignore.
        """
        anchors, objects, labels = pred_instances.priors, gt_instances.bboxes, gt_instances.labels
        if not (len(anchors) and len(objects)):
            return super().assign(pred_instances, gt_instances, gt_instances_ignore, **kwargs)
        ignored = None if gt_instances_ignore is None else gt_instances_ignore.bboxes
        (match,), (best,) = self._assign([anchors], [objects], [ignored], None)
        matched_labels = labels.long()[(match - 1).clamp_(min=0)].masked_fill_(match <= 0, -1)
        return AssignResult(len(objects), match, best, matched_labels)

    def assign_batch(
        self,
        anchors: Tensor,
        objects: Sequence[Boxes],
        ignored: Sequence[Boxes | None] | None = None,
        usable: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Match the anchors of a whole batch at once.

        Args:
            anchors: ``[B, N, 4]`` or ``[B, N, 5]``.
            objects: Each image's boxes.
            ignored: Each image's ignored regions, if it has any.
            usable: Bool ``[B, N]``. The other anchors are left out, as if they were not there.

        Returns:
            ``[B, N]`` matches as :meth:`assign` numbers them, and each anchor's best IoU.
        """
        return self._assign(anchors, objects, ignored or [None] * len(objects), usable)

    def _assign(
        self,
        anchors: Tensor | Sequence[Boxes],
        objects: Sequence[Boxes],
        ignored: Sequence[Boxes | None],
        usable: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        device = anchors[0].device
        if self.perm_repeat_gt_cfg is not None:
            settings = (self.iou_calculator, self.perm_repeat_gt_cfg)
            objects = [perm_repeat_bboxes(b, *settings) if len(b) else b for b in objects]
        for image, (boxes, regions) in enumerate(zip(objects, ignored, strict=True)):
            # As in MMDetection, an image without objects is background even where it is ignored.
            if self.ignore_iof_thr > 0 and regions is not None and len(regions) and len(boxes):
                shape = (len(objects), len(anchors[0]))
                outside = torch.ones(shape, dtype=torch.bool, device=device)
                outside[image] = ~self._is_ignored(anchors[image], regions.to(device))
                usable = outside if usable is None else usable & outside

        # As in MMDetection, a threshold of any other type makes no background.
        limits = self.neg_iou_thr if isinstance(self.neg_iou_thr, float | tuple) else 0.0
        limits = limits if isinstance(limits, tuple) else (0.0, limits)
        if (convert := self._conversion(anchors[0])) is None:
            masks = [None] * len(objects) if usable is None else usable
            results = [
                self._by_blocks(*image, limits)
                for image in zip(anchors, objects, masks, strict=True)
            ]
            match, best = map(torch.stack, zip(*results, strict=True))
            return match, best
        priors = torch.stack([convert(boxes) for boxes in anchors])
        return ops.max_iou_assign(
            priors,
            [convert(boxes) for boxes in objects],
            self.pos_iou_thr,
            limits,
            self.min_pos_iou,
            self.gt_max_assign_all,
            self.match_low_quality,
            usable,
        )

    def _conversion(self, anchors: Boxes) -> Any:
        """What gives the operator the boxes that the calculator would compare, if it can."""
        kind = type(self.iou_calculator)
        if kind is RBboxOverlaps2D:
            return as_rotated
        if kind is RBbox2HBboxOverlaps2D:
            return as_horizontal
        is_wide = get_box_tensor(anchors).dtype in (torch.float32, torch.float64)
        if kind is BboxOverlaps2D and self.iou_calculator.dtype != "fp16" and is_wide:
            return _without_scores
        return None

    def _by_blocks(
        self, anchors: Boxes, objects: Boxes, usable: Tensor | None, limits: tuple[float, float]
    ) -> tuple[Tensor, Tensor]:
        """One image's matches and best IoUs, from any calculator."""
        device = anchors.device
        if 0 < self.gpu_assign_thr < len(objects):
            anchors, objects = anchors.cpu(), objects.cpu()
        nearest = torch.zeros(len(anchors), dtype=torch.int64, device=anchors.device)
        claimed, best = nearest.clone(), None
        for rows in _blocks(objects, anchors):
            ious = self.iou_calculator(objects[rows], anchors).detach()
            if usable is not None:
                ious = ious.where(usable.to(ious.device), -1)
            here, places = ious.max(dim=0)
            # Of equally near objects the first wins, and of those that claim one anchor the last.
            places = places + rows.start
            nearest = places if best is None else nearest.where(here <= best, places)
            best = here if best is None else torch.maximum(best, here)
            if self.match_low_quality:
                top, columns = ious.max(dim=1, keepdim=True)
                numbers = torch.arange(1, len(ious) + 1, device=ious.device)[:, None] + rows.start
                numbers = numbers * (top >= self.min_pos_iou)
                if self.gt_max_assign_all:
                    claimed = claimed.maximum(((ious == top) * numbers).amax(dim=0))
                else:
                    claimed.scatter_reduce_(0, columns.squeeze(1), numbers.squeeze(1), "amax")
        if best is None:
            match, best = nearest, torch.zeros(len(anchors), device=anchors.device)
        else:
            match = torch.where((best >= limits[0]) & (best < limits[1]), 0, -1)
            match = torch.where(best >= self.pos_iou_thr, nearest + 1, match)
            match = torch.where(claimed > 0, claimed, match)
        match, best = match.to(device), best.to(device)
        return (
            (match, best) if usable is None else (match.where(usable, -1), best.where(usable, -1))
        )

    def _is_ignored(self, anchors: Boxes, regions: Boxes) -> Tensor:
        """Whether each anchor overlaps an ignored region too much."""
        iof: Callable[..., Tensor] = functools.partial(self.iou_calculator, mode="iof")
        if (convert := self._conversion(anchors)) in (as_horizontal, _without_scores):
            anchors, regions, iof = convert(anchors), convert(regions), _horizontal_iof
        covered = torch.zeros(len(anchors), dtype=torch.bool, device=anchors.device)
        if self.ignore_wrt_candidates:
            for rows in _blocks(anchors, regions):
                shares = iof(anchors[rows], regions)
                covered[rows] = shares.amax(dim=1) > self.ignore_iof_thr
        else:
            for rows in _blocks(regions, anchors):
                shares = iof(regions[rows], anchors)
                covered |= shares.amax(dim=0) > self.ignore_iof_thr
        return covered


def _without_scores(boxes: Boxes) -> Tensor:
    tensor = to_float32(boxes).detach()
    if not len(tensor):
        return tensor.new_empty(0, 4)
    return tensor[:, :4] if tensor.shape[1] == 5 else tensor


def _horizontal_iof(first: Tensor, second: Tensor) -> Tensor:
    """``bbox_overlaps(first, second, 'iof')``, which itself waits for a GPU to copy its epsilon."""
    near, far = first[:, None, :2], first[:, None, 2:]
    shared = (far.minimum(second[:, 2:]) - near.maximum(second[:, :2])).clamp(min=0)
    return shared.prod(dim=2) / (far - near).prod(dim=2).clamp(min=1e-6)


def _blocks(rows: Boxes, columns: Boxes) -> list[slice]:
    step = max(_MAX_PAIRS // max(len(columns), 1), 1)
    return [slice(start, start + step) for start in range(0, len(rows), step)]

"""MMDetection's ``MaxIoUAssigner`` on mmext's fused operator."""

from collections.abc import Callable
from typing import Any

import torch
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor, nn

from mmext import ops

from .measure import Edits, Measure
from .stock import attributes_named, is_eager_on_cpu, stock_name

# IoUs that are this close are equal but for rounding.
_TIE = 1e-4


def _horizontal(objects: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    return objects[:, :4], anchors[:, :4]


def _rotated(objects: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    return _clamped(objects), _clamped(anchors)


def _rotated_as_horizontal(objects: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    from mmrotate.structures.bbox import rbox2hbox

    return rbox2hbox(objects[:, :5]), anchors[:, :4]


def _clamped(boxes: Tensor) -> Tensor:
    """MMRotate's limits, by which a box without area still overlaps its anchors."""
    centres, sides = boxes[:, :2].clamp(-1e7, 1e7), boxes[:, 2:4].clamp(min=1e-3)
    return torch.cat([centres, sides, boxes[:, 4:5]], dim=1)


# The objects and anchors that each IoU calculator compares.
_COMPARED: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "mmdet.BboxOverlaps2D": _horizontal,
    "mmrotate.RBboxOverlaps2D": _rotated,
    "mmrotate.RBbox2HBboxOverlaps2D": _rotated_as_horizontal,
}


def fusable_assigners(model: nn.Module) -> list[Any]:
    """The model's assigners whose results the operator gives."""
    return [
        assigner
        for assigner in attributes_named(model, "mmdet.MaxIoUAssigner")
        if stock_name(assigner.iou_calculator) in _COMPARED
        and getattr(assigner.iou_calculator, "dtype", None) != "fp16"
        and getattr(assigner, "perm_repeat_gt_cfg", None) is None
    ]


def _fuse(model: nn.Module, edits: Edits) -> int:
    assigners = fusable_assigners(model)
    for assigner in assigners:
        edits.wrap(assigner, "assign", _assign)
    return len(assigners)


def _assign(
    assigner: Any,
    assign: Callable[..., Any],
    pred_instances: Any,
    gt_instances: Any,
    gt_instances_ignore: Any = None,
    **kwargs: Any,
) -> Any:
    from mmdet.models.task_modules import AssignResult

    objects = get_box_tensor(gt_instances.bboxes).detach()
    anchors = get_box_tensor(pred_instances.priors).detach()
    ignores = assigner.ignore_iof_thr > 0 and gt_instances_ignore
    plain = all(
        is_eager_on_cpu(boxes) and len(boxes) and boxes.dtype == torch.float32
        for boxes in (objects, anchors)
    )
    if ignores or not plain or not isinstance(assigner.neg_iou_thr, float | tuple):
        return assign(pred_instances, gt_instances, gt_instances_ignore, **kwargs)
    objects, anchors = _COMPARED[stock_name(assigner.iou_calculator)](objects, anchors)
    (match,), (best,) = ops.max_iou_assign(
        anchors[None],
        [objects],
        assigner.pos_iou_thr,
        assigner.neg_iou_thr,
        assigner.min_pos_iou,
        assigner.gt_max_assign_all,
        assigner.match_low_quality,
    )
    labels = gt_instances.labels.long()[(match - 1).clamp_(min=0)].masked_fill_(match <= 0, -1)
    return AssignResult(len(objects), match, best, labels)


def differ_by_ties(assigner: Any, objects: Any, anchors: Any, first: Any, second: Any) -> bool:
    """Whether rounding explains all the differences between two ``AssignResult``.

    The assigner finds an object's best anchors with ``==``. So where a small object lies within
    several, the last bit of their IoUs decides, and two IoU kernels choose differently.
    """
    if not torch.allclose(first.max_overlaps, second.max_overlaps, 0, _TIE, equal_nan=True):
        return False
    differs = first.gt_inds != second.gt_inds
    if not differs.any():
        return torch.equal(first.labels, second.labels)
    ious = assigner.iou_calculator(objects, anchors)
    theirs, best = ious[:, differs], first.max_overlaps[differs]
    tied = ((theirs > ious.amax(dim=1, keepdim=True) - _TIE) & (theirs > 0)).any(dim=0)
    tied |= (theirs > best - _TIE).sum(dim=0) > 1
    tied &= best > 0
    limits = torch.tensor(assigner.neg_iou_thr).flatten().tolist()
    for limit in (assigner.pos_iou_thr, *filter(None, limits)):
        tied |= (best - limit).abs() < _TIE
    return bool(tied.all())


ASSIGNMENT = Measure("assignment", _fuse)

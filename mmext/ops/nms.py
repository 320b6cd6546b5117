"""Non-maximum suppression of horizontal boxes, rotated boxes and quadrilaterals.

All forms visit boxes by falling score, ties by index and a NaN score last. They drop a box whose
IoU with a kept one is above the threshold. A box that overlaps nothing (no area, a negative side,
a field that is not finite) is kept. No boxes give empty results.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .soft_nms import soft_nms
from .specs.nms import BATCHED_NMS, NMS, NMS_QUADRI, NMS_ROTATED

# By the boxes' number of columns: the type that suppresses them, and its own settings.
_KINDS = {4: ("nms", ["offset"]), 5: ("nms_rotated", ["clockwise"]), 8: ("nms_quadri", [])}


def _with_scores(boxes: Tensor, scores: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    parts = boxes.index_select(0, keep), scores.index_select(0, keep).unsqueeze(1)
    if boxes.dtype == scores.dtype == torch.float32:
        return torch.cat(parts, 1), keep
    # Not under autocast, whose rule for cat refuses the other half-precision type.
    with torch.autocast(boxes.device.type, enabled=False):
        return torch.cat(parts, 1), keep


def _limit(name: str, keep: Tensor, scores: Tensor, score_threshold: float, max_num: int) -> Tensor:
    for argument, value in (("score_threshold", score_threshold), ("max_num", max_num)):
        if not hasattr(value, "__float__"):
            raise TypeError(f"{name}: {argument} must be a number (0 for no limit), got {value!r}")
    # A box is only ever dropped by a better one, so low scores may as well be removed afterwards.
    if score_threshold > 0:
        keep = keep[scores[keep] > score_threshold]
    return keep[:max_num] if max_num > 0 else keep


def nms(
    boxes: Any,
    scores: Any,
    iou_threshold: float,
    offset: int = 0,
    score_threshold: float = 0,
    max_num: int = -1,
) -> tuple[Any, Any]:
    """Suppress horizontal boxes.

    Args:
        boxes: ``[N, 4]``, as ``(x1, y1, x2, y2)``. A NumPy array gives NumPy results.
        scores: ``[N]``.
        iou_threshold: The largest IoU that two kept boxes may have.
        offset: 0 or 1. A box is ``x2 - x1 + offset`` wide.
        score_threshold: If positive, only boxes with a higher score are kept.
        max_num: If positive, at most this many are kept.

    Returns:
        The kept boxes with their scores, ``[K, 5]``, and their int64 indices, best first.

    Example:
        >>> import torch
        >>> from mmext.ops import nms
        >>> boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 8], [20, 20, 30, 30]])
        >>> scores = torch.tensor([0.9, 0.8, 0.7])
        >>> nms(boxes, scores, iou_threshold=0.5)[1]
        tensor([0, 2])
    """
    from_numpy = _is_numpy(boxes)
    boxes, scores = (torch.from_numpy(x.copy()) if _is_numpy(x) else x for x in (boxes, scores))
    keep = NMS(boxes, scores, iou_threshold, offset)
    keep = _limit("nms", keep, scores, score_threshold, max_num)
    dets, keep = _with_scores(boxes, scores, keep)
    return (dets.numpy(), keep.numpy()) if from_numpy else (dets, keep)


def _is_numpy(value: object) -> bool:
    return hasattr(value, "__array_interface__")


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    clockwise: bool = True,
) -> tuple[Tensor, Tensor]:
    """Suppress rotated boxes.

    Unlike MMCV, it honours ``labels``, keeps a box whose IoU equals the threshold, and gives an
    empty index tensor for no boxes.

    Args:
        dets: ``[N, 5]``, as ``(cx, cy, w, h, angle)`` with the angle in radians.
        scores: ``[N]``.
        iou_threshold: The largest IoU that two kept boxes may have.
        labels: ``[N]`` integers. With them, only boxes of one label compete.
        clockwise: Whether a positive angle turns a box clockwise on screen.

    Returns:
        The kept boxes with their scores, ``[K, 6]``, and their int64 indices, best first.

    Example:
        >>> import torch
        >>> from mmext.ops import nms_rotated
        >>> boxes = torch.tensor([[0.0, 0, 8, 2, 0], [0, 0, 8, 2, 0.1], [0, 0, 8, 2, 1.5]])
        >>> dets, keep = nms_rotated(boxes, torch.tensor([0.9, 0.8, 0.7]), iou_threshold=0.5)
        >>> keep
        tensor([0, 2])
    """
    return _with_scores(dets, scores, NMS_ROTATED(dets, scores, iou_threshold, labels, clockwise))


def nms_quadri(
    dets: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Suppress quadrilaterals, by :func:`box_iou_quadri`.

    It differs from MMCV as :func:`nms_rotated` does.

    Args:
        dets: ``[N, 8]``, as ``(x1, y1, ..., x4, y4)``.
        scores: ``[N]``.
        iou_threshold: The largest IoU that two kept quadrilaterals may have.
        labels: ``[N]`` integers. With them, only quadrilaterals of one label compete.

    Returns:
        The kept ones with their scores, ``[K, 9]``, and their int64 indices, best first.
    """
    return _with_scores(dets, scores, NMS_QUADRI(dets, scores, iou_threshold, labels))


def _batched_soft_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor, settings: dict[str, Any], class_agnostic: bool
) -> tuple[Tensor, Tensor]:
    own = {"iou_threshold", "sigma", "min_score", "method", "offset"}
    known = own | {"type", "class_agnostic", "max_num", "split_thr"}
    if not known.issuperset(settings):
        raise ValueError(
            f"batched_nms: nms_cfg of the type 'soft_nms' may have {sorted(known)}, "
            f"got {list(settings)}"
        )
    labels = None if settings.get("class_agnostic", class_agnostic) else idxs
    dets, keep = soft_nms(boxes, scores, idxs=labels, **{k: settings[k] for k in own & {*settings}})
    keep = _limit("batched_nms", keep, scores, 0, settings.get("max_num", -1))
    return dets[: len(keep)], keep


def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    nms_cfg: Mapping[str, Any] | None,
    class_agnostic: bool = False,
) -> tuple[Tensor, Tensor]:
    """Suppress within each class. Unlike MMCV, it does not shift boxes, which costs precision.

    Args:
        boxes: ``[N, 4]`` for the types ``'nms'`` and ``'soft_nms'``, ``[N, 5]`` for
            ``'nms_rotated'``, ``[N, 8]`` for ``'nms_quadri'``.
        scores: ``[N]``.
        idxs: ``[N]`` integers. Only boxes with the same one compete.
        nms_cfg: ``iou_threshold``, and optionally ``type`` (by default the one that fits the
            boxes), ``class_agnostic``, ``score_threshold``, ``max_num``, and ``offset`` or
            ``clockwise``. MMCV's ``split_thr`` is accepted; memory is linear in N without it. The
            type ``'soft_nms'`` takes :func:`soft_nms`'s settings in place of ``score_threshold``,
            and gives the lowered scores. ``None`` only sorts the boxes.
        class_agnostic: Let all boxes compete, unless ``nms_cfg`` says otherwise.

    Returns:
        The kept boxes with their scores as a last column, and their int64 indices, best first.

    Example:
        >>> import torch
        >>> from mmext.ops import batched_nms
        >>> boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 8], [20, 20, 30, 30]])
        >>> scores = torch.tensor([0.9, 0.8, 0.7])
        >>> batched_nms(boxes, scores, torch.tensor([0, 1, 1]), dict(iou_threshold=0.5))[1]
        tensor([0, 1, 2])
    """
    if not isinstance(nms_cfg, (Mapping, type(None))):
        raise TypeError(f"batched_nms: nms_cfg must be a dict or None, got {nms_cfg!r}")
    # No IoU is above 1, so that threshold keeps every box.
    settings: dict[str, Any] = {"iou_threshold": 1.0} if nms_cfg is None else dict(nms_cfg)
    if settings.get("type") == "soft_nms":
        return _batched_soft_nms(boxes, scores, idxs, settings, class_agnostic)
    columns = boxes.shape[-1] if isinstance(boxes, Tensor) and boxes.dim() else 4
    kind, options = _KINDS.get(columns, _KINDS[4])
    if settings.get("type", kind) != kind:
        raise ValueError(
            "batched_nms: nms_cfg['type'] must be 'nms' or 'soft_nms' for boxes of shape [N, 4], "
            "'nms_rotated' for [N, 5] or 'nms_quadri' for [N, 8], "
            f"got {settings['type']!r} for {list(boxes.shape)}"
        )
    optional = {"type", "class_agnostic", "score_threshold", "max_num", "split_thr", *options}
    if set(settings) - optional != {"iou_threshold"}:
        raise ValueError(
            f"batched_nms: nms_cfg must have 'iou_threshold' and may have {sorted(optional)}, "
            f"got {list(settings)}"
        )

    if settings.get("class_agnostic", class_agnostic):
        idxs = torch.zeros_like(scores, dtype=torch.int64)
    if kind == "nms_quadri":
        keep = NMS_QUADRI(boxes, scores, settings["iou_threshold"], idxs)
    elif settings.get("clockwise", True):
        keep = BATCHED_NMS(
            boxes, scores, idxs, settings["iou_threshold"], settings.get("offset", 0)
        )
    else:
        keep = NMS_ROTATED(boxes, scores, settings["iou_threshold"], idxs, False)
    keep = _limit(
        "batched_nms", keep, scores, settings.get("score_threshold", 0), settings.get("max_num", -1)
    )
    return _with_scores(boxes, scores, keep)

"""Running a model's own anchor generator and assigner on a split's objects, as resized."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from mmdet.models.task_modules import AnchorGenerator, anchor_inside_flags
from mmdet.structures.bbox import get_box_tensor, get_box_type
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmext.datasets import Problem
from mmext.engine.any_boxes import rotated
from mmext.hooks.model_accuracy.diagnosis import diagnose_no_positives
from mmext.hooks.model_accuracy.positives import AnchorRange, PositiveCounts, anchor_range
from mmext.models import S2AHead
from mmext.structures import RotatedBoxes, corners_to_boxes

from .annotations import SplitAnnotations, evenly_spaced
from .pipelines import PipelineScale, has_class_name, untracked_steps
from .problems import error, warning

_ATSS = ("ATSSAssigner", "RotatedATSSAssigner")
# A larger input is matched in crops of this side, each of which has its objects well inside.
_CROP_SIZE = 2048
_MAX_PAIRS = 2**24


@dataclass(frozen=True)
class AnchorMatches:
    """How a split's N objects match the anchors. Those that were not tried have an IoU of NaN.

    Attributes:
        best_iou: ``[N]``, with the nearest anchor.
        unmatched: ``[N]``: the assigner makes no anchor a positive of it.
        weak: ``[N]``: it has a positive, but only as the best of anchors that are all below
            ``pos_iou_thr``.
        min_positive_iou: The IoU at which an object on its own is sure of a positive.
        scaled: ``[N, 5]``, the boxes in the network's input.
        method: A sentence on the anchors, the thresholds and the scale.
        anchors: The range of the anchors.
    """

    best_iou: np.ndarray
    unmatched: np.ndarray
    weak: np.ndarray
    min_positive_iou: float
    scaled: np.ndarray
    method: str
    anchors: AnchorRange


def find_anchor_head(model: nn.Module) -> tuple[str, Any] | None:
    """Return the head that assigns objects to fixed anchors by their boxes alone, with its path."""
    for name, module in model.named_modules():
        if hasattr(module, "prior_generator") and hasattr(module, "assigner"):
            assigner = module.assigner
            fixed = isinstance(module.prior_generator, AnchorGenerator)
            known = type(assigner).__name__ in ("MaxIoUAssigner", *_ATSS)
            # With an `alpha`, ATSS reads predictions.
            known = known and getattr(assigner, "alpha", None) is None
            return (name, module) if fixed and known else None
    return None


def match_anchors(
    anns: SplitAnnotations, name: str, head: Any, max_images: int
) -> AnchorMatches | None:
    """Assign the objects of up to ``max_images`` images. Return None if there are none."""
    nonempty = list(anns.nonempty_images())
    if not nonempty:
        return None
    matcher, scaling = _Matcher(head), PipelineScale(anns.steps)
    best, matched = np.full(len(anns.labels), np.nan), np.zeros(len(anns.labels), bool)
    scaled, scales = np.zeros_like(anns.boxes), []
    for image, rows in (nonempty[index] for index in evenly_spaced(len(nonempty), max_images)):
        factors = scaling.factors(anns.sizes[image])
        scales.append(factors.prod() ** 0.5)
        corners = anns.corners[rows] * factors
        scaled[rows] = corners_to_boxes(torch.from_numpy(corners)).numpy()
        for inside, origin, size in _crops(corners, anns.sizes[image] * factors):
            best[rows[inside]], matched[rows[inside]] = matcher.match(
                corners[inside] - origin, size
            )
    threshold = getattr(head.assigner, "pos_iou_thr", 0)
    anchors = anchor_range(rotated(matcher.grid(_CROP_SIZE // 2, _CROP_SIZE // 2)[0]))
    anchors = anchors._replace(right=math.inf, bottom=math.inf)
    low, high = f"{min(scales):.2g}", f"{max(scales):.2g}"
    method = (
        f"Anchors: those of {name}, {anchors.smallest:.0f} to {anchors.largest:.0f} px across, "
        f"with {_describe(head.assigner)}, on {anns.name} images scaled by "
        f"{low if low == high else f'{low} to {high}'}."
    )
    if len(scales) < len(nonempty):
        method += f" The objects of {len(scales)} of {len(nonempty)} images were tried."
    if untracked := untracked_steps(anns.steps):
        method += f" That scale leaves out {', '.join(untracked)}."
    unmatched, weak = np.isfinite(best) & ~matched, matched & (best < threshold)
    return AnchorMatches(
        best, unmatched, weak, _min_positive_iou(head.assigner), scaled, method, anchors
    )


def check_matches(anns: SplitAnnotations, matches: AnchorMatches) -> Iterator[Problem]:
    """Report the objects without a positive anchor, and those whose best IoU is very low."""
    # An object outside its image has a warning of its own.
    tried = np.isfinite(matches.best_iou) & ~anns.off_image
    unmatched = matches.unmatched & tried
    poor = matches.weak & tried & (matches.best_iou < 0.1)
    certain = tried.sum() >= 10 and not untracked_steps(anns.steps)
    level = error if certain and unmatched.sum() == tried.sum() else warning
    crowded = unmatched & (matches.best_iou >= matches.min_positive_iou)
    for mask, problem, fault in [
        (unmatched & ~crowded, level, "would match no anchor"),
        (crowded, warning, "would lose their best anchors to their neighbours, and match none"),
        (poor, warning, "overlap no anchor by an IoU of 0.1, and will be hard to learn"),
    ]:
        if not mask.any():
            continue
        remedy = "Train on larger images, or add a finer level of anchors."
        if mask is not crowded:
            examples = matches.scaled[mask].tolist()
            remedy = diagnose_no_positives(
                PositiveCounts(examples=examples, anchors=matches.anchors)
            )
        yield problem(
            "anchors",
            f"{anns.name}: {mask.sum()} of {tried.sum()} objects {fault}: "
            f"{anns.locations(mask)}. {remedy}",
        )


def _min_positive_iou(assigner: Any) -> float:
    if has_class_name(assigner, *_ATSS):
        return math.inf
    fallback = assigner.min_pos_iou if assigner.match_low_quality else math.inf
    return max(min(assigner.pos_iou_thr, fallback), 1e-9)


def _describe(assigner: Any) -> str:
    if has_class_name(assigner, *_ATSS):
        return f"ATSS's topk={assigner.topk}"
    fallback = f"min_pos_iou={assigner.min_pos_iou:.2f}".rstrip("0").rstrip(".")
    if not assigner.match_low_quality:
        fallback = "match_low_quality=False"
    return f"pos_iou_thr={assigner.pos_iou_thr:g} and {fallback}"


def _crops(
    corners: np.ndarray, extent: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the indices of some objects, and the origin and size of a crop that holds them."""
    step = _CROP_SIZE // 2
    cells = np.where(extent > _CROP_SIZE, corners.mean(axis=1).clip(0, extent) // step, 0)
    for cell in np.unique(cells, axis=0):
        origin = np.maximum(cell * step - step // 2, 0)
        size = np.minimum(extent - origin, _CROP_SIZE).round().clip(1).astype(int)
        yield np.flatnonzero((cells == cell).all(axis=1)), origin, size


class _Matcher:
    def __init__(self, head: Any) -> None:
        self._generator, self._assigner = head.prior_generator, head.assigner
        self._border = head.train_cfg.get("allowed_border", -1)
        self._rotates_anchors = isinstance(head, S2AHead)
        self.grid = lru_cache(maxsize=4)(self._grid)

    def _grid(self, width: int, height: int) -> tuple[Tensor, list[Tensor]]:
        """All anchors of an input, and each level's flags of those that the head uses."""
        sizes = [(math.ceil(height / y), math.ceil(width / x)) for x, y in self._generator.strides]
        levels = list(map(get_box_tensor, self._generator.grid_priors(sizes, device="cpu")))
        if self._rotates_anchors:
            levels = [rotated(level) for level in levels]
        used = []
        for level in levels:
            flags = torch.ones(len(level), dtype=torch.bool)
            if level.size(1) == 4:
                flags = anchor_inside_flags(level, flags, (height, width), self._border)
            elif self._border >= 0:
                flags = RotatedBoxes(level).is_inside((height, width), allowed_border=self._border)
            used.append(flags)
        return torch.cat(levels), used

    def _to_box_type(self, corners: Tensor) -> Tensor:
        """Convert to the assigner's box type, which the name of its IoU calculator shows."""
        name = type(self._assigner.iou_calculator).__name__
        if "RBbox" in name:
            return corners_to_boxes(corners)
        return corners.flatten(1) if "QBbox" in name else torch.cat(corners.aminmax(dim=1), dim=1)

    def match(self, corners: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give each object's best IoU, and whether it gets a positive."""
        anchors, used = self.grid(*size.tolist())
        anchors = anchors[torch.cat(used)]
        if not len(anchors):
            return np.zeros(len(corners)), np.zeros(len(corners), bool)
        boxes = self._to_box_type(torch.from_numpy(corners)).float()
        # This assigner of MMRotate's takes only that package's class of boxes.
        typed = has_class_name(self._assigner, "RotatedATSSAssigner")
        wrap = get_box_type("rbox")[1] if typed else torch.as_tensor
        counts = (
            [[int(flags.sum()) for flags in used]] if has_class_name(self._assigner, *_ATSS) else []
        )
        best, matched = [], []
        for block in boxes.split(max(_MAX_PAIRS // len(anchors), 1)):
            objects = InstanceData(bboxes=wrap(block), labels=torch.zeros(len(block)).long())
            result = self._assigner.assign(InstanceData(priors=wrap(anchors)), *counts, objects)
            matched.append(torch.isin(torch.arange(len(block)) + 1, result.gt_inds.unique()))
            best.append(self._assigner.iou_calculator(block, anchors).amax(dim=1))
        ious = torch.cat(best)
        # With min_pos_iou=0, MMDetection gives every anchor to an object that touches none.
        return ious.numpy(), (torch.cat(matched) & (ious > 0)).numpy()

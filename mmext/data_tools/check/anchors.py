"""Giving a split's objects to a model's own anchors and assigner, at the pipeline's scale."""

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
from mmext.hooks.model_accuracy.diagnosis import of_no_positives
from mmext.hooks.model_accuracy.positives import AnchorRange, Tally, anchor_range
from mmext.structures import RotatedBoxes, corners_to_boxes

from .findings import error, warning
from .pipelines import Scaling, is_a, unfollowed_steps
from .survey import Survey, spread

_ATSS = ("ATSSAssigner", "RotatedATSSAssigner")
# A larger input is matched in windows of this side, with each object well inside its window.
_WINDOW = 2048
_MAX_PAIRS = 2**24


@dataclass(frozen=True)
class Matches:
    """How a survey's N objects fare. Those that were not tried have an IoU of NaN.

    Attributes:
        best_iou: ``[N]``, with the nearest anchor.
        unmatched: ``[N]``: the assigner makes no anchor a positive of it.
        weak: ``[N]``: it has a positive, but only as the best of anchors that are all below
            ``pos_iou_thr``.
        least_iou: The IoU at which an object on its own is sure of a positive.
        scaled: ``[N, 5]``, the boxes in the network's input.
        method: A sentence on the anchors, the thresholds and the scale.
        anchors: The range of the anchors.
    """

    best_iou: np.ndarray
    unmatched: np.ndarray
    weak: np.ndarray
    least_iou: float
    scaled: np.ndarray
    method: str
    anchors: AnchorRange


def first_stage(model: nn.Module) -> tuple[str, Any] | None:
    """Return the head that assigns objects to fixed anchors by their boxes alone, with its path."""
    for name, module in model.named_modules():
        if hasattr(module, "prior_generator") and hasattr(module, "assigner"):
            assigner = module.assigner
            fixed = isinstance(module.prior_generator, AnchorGenerator)
            known = type(assigner).__name__ in ("MaxIoUAssigner", *_ATSS)
            return (name, module) if fixed and known else None
    return None


def match_anchors(survey: Survey, name: str, head: Any, most_images: int) -> Matches | None:
    """Assign the objects of up to ``most_images`` images. Return None if there are none."""
    filled = list(survey.filled())
    if not filled:
        return None
    matcher, scaling = _Matcher(head), Scaling(survey.steps)
    best, matched = np.full(len(survey.labels), np.nan), np.zeros(len(survey.labels), bool)
    scaled, scales = np.zeros_like(survey.boxes), []
    for image, rows in (filled[index] for index in spread(len(filled), most_images)):
        factors = scaling.of(survey.sizes[image])
        scales.append(factors.prod() ** 0.5)
        corners = survey.corners[rows] * factors
        scaled[rows] = corners_to_boxes(torch.from_numpy(corners)).numpy()
        for inside, origin, size in _windows(corners, survey.sizes[image] * factors):
            best[rows[inside]], matched[rows[inside]] = matcher.match(
                corners[inside] - origin, size
            )
    threshold = getattr(head.assigner, "pos_iou_thr", 0)
    anchors = anchor_range(rotated(matcher.grid(_WINDOW // 2, _WINDOW // 2)[0]))
    anchors = anchors._replace(right=math.inf, bottom=math.inf)
    low, high = f"{min(scales):.2g}", f"{max(scales):.2g}"
    method = (
        f"Anchors: those of {name}, {anchors.smallest:.0f} to {anchors.largest:.0f} px across, "
        f"with {_describe(head.assigner)}, on {survey.name} images scaled by "
        f"{low if low == high else f'{low} to {high}'}."
    )
    if len(scales) < len(filled):
        method += f" The objects of {len(scales)} of {len(filled)} images were tried."
    if unfollowed := unfollowed_steps(survey.steps):
        method += f" That scale leaves out {', '.join(unfollowed)}."
    unmatched, weak = np.isfinite(best) & ~matched, matched & (best < threshold)
    return Matches(best, unmatched, weak, _least_iou(head.assigner), scaled, method, anchors)


def check_matches(survey: Survey, matches: Matches) -> Iterator[Problem]:
    """Report the objects without a positive anchor, and those whose anchors barely touch them."""
    # An object that lies off its image is reported as that.
    tried = np.isfinite(matches.best_iou) & ~survey.off
    unmatched = matches.unmatched & tried
    poor = matches.weak & tried & (matches.best_iou < 0.1)
    certain = tried.sum() >= 10 and not unfollowed_steps(survey.steps)
    level = error if certain and unmatched.sum() == tried.sum() else warning
    crowded = unmatched & (matches.best_iou >= matches.least_iou)
    for chosen, problem, fault in [
        (unmatched & ~crowded, level, "would match no anchor"),
        (crowded, warning, "would lose their best anchors to their neighbours, and match none"),
        (poor, warning, "overlap no anchor by an IoU of 0.1, and will be hard to learn"),
    ]:
        if not chosen.any():
            continue
        why = "Train on larger images, or add a finer level of anchors."
        if chosen is not crowded:
            examples = matches.scaled[chosen].tolist()
            why = of_no_positives(Tally(examples=examples, anchors=matches.anchors))
        yield problem(
            "anchors",
            f"{survey.name}: {chosen.sum()} of {tried.sum()} objects {fault}: "
            f"{survey.places(chosen)}. {why}",
        )


def _least_iou(assigner: Any) -> float:
    if is_a(assigner, *_ATSS):
        return math.inf
    fallback = assigner.min_pos_iou if assigner.match_low_quality else math.inf
    return max(min(assigner.pos_iou_thr, fallback), 1e-9)


def _describe(assigner: Any) -> str:
    if is_a(assigner, *_ATSS):
        return f"ATSS's topk={assigner.topk}"
    fallback = f"min_pos_iou={assigner.min_pos_iou:.2f}".rstrip("0").rstrip(".")
    if not assigner.match_low_quality:
        fallback = "match_low_quality=False"
    return f"pos_iou_thr={assigner.pos_iou_thr:g} and {fallback}"


def _windows(
    corners: np.ndarray, extent: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the indices of some objects, and the origin and size of a window round them."""
    step = _WINDOW // 2
    cells = corners.mean(axis=1).clip(0, extent) // step * (extent > _WINDOW)
    for cell in np.unique(cells, axis=0):
        origin = np.maximum(cell * step - step // 2, 0)
        size = np.minimum(extent - origin, _WINDOW).round().clip(1).astype(int)
        yield np.flatnonzero((cells == cell).all(axis=1)), origin, size


class _Matcher:
    def __init__(self, head: Any) -> None:
        self._generator, self._assigner = head.prior_generator, head.assigner
        self._border = head.train_cfg.get("allowed_border", -1)
        self.grid = lru_cache(maxsize=4)(self._grid)

    def _grid(self, width: int, height: int) -> tuple[Tensor, list[Tensor]]:
        """All anchors of an input, and each level's flags of those that the head uses."""
        sizes = [(math.ceil(height / y), math.ceil(width / x)) for x, y in self._generator.strides]
        levels = list(map(get_box_tensor, self._generator.grid_priors(sizes, device="cpu")))
        used = []
        for level in levels:
            flags = torch.ones(len(level), dtype=torch.bool)
            if level.size(1) == 4:
                flags = anchor_inside_flags(level, flags, (height, width), self._border)
            elif self._border >= 0:
                flags = RotatedBoxes(level).is_inside((height, width), allowed_border=self._border)
            used.append(flags)
        return torch.cat(levels), used

    def _boxes(self, corners: Tensor) -> Tensor:
        """The objects in the form that the assigner takes, which its calculator's name tells."""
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
        boxes = self._boxes(torch.from_numpy(corners)).float()
        # This assigner of MMRotate's takes only that package's class of boxes.
        typed = is_a(self._assigner, "RotatedATSSAssigner")
        wrap = get_box_type("rbox")[1] if typed else torch.as_tensor
        counts = [[int(flags.sum()) for flags in used]] if is_a(self._assigner, *_ATSS) else []
        best, matched = [], []
        for block in boxes.split(max(_MAX_PAIRS // len(anchors), 1)):
            objects = InstanceData(bboxes=wrap(block), labels=torch.zeros(len(block)).long())
            result = self._assigner.assign(InstanceData(priors=wrap(anchors)), *counts, objects)
            matched.append(torch.isin(torch.arange(len(block)) + 1, result.gt_inds.unique()))
            best.append(self._assigner.iou_calculator(block, anchors).amax(dim=1))
        ious = torch.cat(best)
        # With min_pos_iou=0, MMDetection gives every anchor to an object that touches none.
        return ious.numpy(), (torch.cat(matched) & (ious > 0)).numpy()

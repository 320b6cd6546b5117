"""Giving any assigner of rotated boxes what it reads: anchors, levels or predictions."""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from mmdet.models.task_modules import MaxIoUAssigner
from mmengine.structures import InstanceData
from torch import Tensor

from mmext.structures import RotatedBoxes
from mmext.utils import UserError

from ..task_modules import RBboxOverlaps2D, RotatedAnchorGenerator, TaskAlignedRotatedAssigner
from .anchors import match_anchors, stack_masks, takes_batches
from .trial import describe, try_out

_TRIAL_CELLS = 12


class Candidates(NamedTuple):
    """What a batch offers an assigner.

    Attributes:
        anchors: ``[B, N, 5]``, by level.
        level_sizes: The number of anchors on each level.
        strides: Each level's ``(x, y)`` strides.
        logits: ``[B, N, C]``.
        boxes: ``[B, N, 5]`` decoded predictions, if the assigner reads them.
    """

    anchors: Tensor
    level_sizes: Sequence[int]
    strides: Sequence[tuple[int, int]]
    logits: Tensor
    boxes: Tensor | None


@dataclass(frozen=True)
class AssignerInterface:
    """How an assigner's ``assign`` is called.

    Attributes:
        box_types: Whether boxes are ``RotatedBoxes`` instead of tensors.
        predictions: Whether it also gets ``scores``, as logits, and the decoded ``bboxes``.
        points: Whether ``priors`` are ``(x, y, stride_x, stride_y)`` instead of the anchors.
        levels: Whether it takes ``num_level_priors``.
    """

    box_types: bool = False
    predictions: bool = False
    points: bool = False
    levels: bool = False

    def match(
        self,
        assigner: Any,
        candidates: Candidates,
        objects: Sequence[InstanceData],
        ignored: Sequence[InstanceData | None],
        usable: Sequence[Tensor | None],
    ) -> tuple[Tensor, Tensor | None]:
        """Match a batch's anchors to its objects, with the last arguments of ``match_anchors``.

        Returns:
            The ``[B, N]`` matches. Then, from an assigner that reads predictions, how well each
            positive fits its object, from 0 to 1, with 0 for the other anchors.
        """
        anchors, _, _, logits, boxes = candidates
        if self == AssignerInterface():
            return match_anchors(assigner, anchors, objects, ignored, usable), None
        if takes_batches(assigner, TaskAlignedRotatedAssigner):
            masks = stack_masks(usable, anchors)
            return assigner.assign_batch(anchors[..., :2], logits, boxes, objects, masks)
        results = [
            self._match_image(assigner, candidates, image, *rest)
            for image, rest in enumerate(zip(objects, ignored, usable, strict=True))
        ]
        match, fit = map(torch.stack, zip(*results, strict=True))
        return match, fit.where(match > 0, 0).clamp(0, 1) if self.predictions else None

    def _match_image(
        self,
        assigner: Any,
        candidates: Candidates,
        image: int,
        objects: InstanceData,
        ignored: InstanceData | None,
        usable: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        anchors, sizes = candidates.anchors[image], list(candidates.level_sizes)
        offered = InstanceData(priors=self._boxes(anchors))
        if self.points:
            levels = zip(candidates.strides, sizes, strict=True)
            strides = torch.cat([anchors.new_tensor(pair).expand(n, 2) for pair, n in levels])
            offered.priors = torch.cat([anchors[:, :2], strides], dim=1)
        if self.predictions and candidates.boxes is not None:
            offered.scores = candidates.logits[image]
            offered.bboxes = self._boxes(candidates.boxes[image])
        rows: Any = slice(None) if usable is None else usable.nonzero().squeeze(1)
        if self.levels and usable is not None:
            sizes = torch.stack([level.sum() for level in usable.split(sizes)]).tolist()
        result = assigner.assign(
            offered[rows],
            *([sizes] if self.levels else []),
            InstanceData(bboxes=self._boxes(objects.bboxes), labels=objects.labels),
            None if ignored is None else InstanceData(bboxes=self._boxes(ignored.bboxes)),
        )
        match, fit = result.gt_inds.new_full((len(anchors),), -1), anchors.new_zeros(len(anchors))
        match[rows] = result.gt_inds
        if self.predictions:
            fit[rows] = result.max_overlaps.to(fit.dtype)
        return match, fit

    def _boxes(self, boxes: Tensor) -> Tensor | RotatedBoxes:
        return RotatedBoxes(boxes, clone=False) if self.box_types else boxes


def find_interface(
    assigner: Any, strides: Sequence[tuple[int, int]], num_classes: int, owner: str
) -> AssignerInterface:
    """Find the plainest way of calling an assigner in which it matches a made-up object.

    Raises:
        UserError: If there is none, or if its ``iou_calculator`` is not for rotated boxes.
    """
    name = f"{owner}'s assigner, {type(assigner).__name__},"
    calculator = getattr(assigner, "iou_calculator", None)
    unknown = calculator is not None and type(calculator) is not RBboxOverlaps2D
    if unknown and try_out(calculator, _finds_a_box_equal_to_itself) is not True:
        raise UserError(
            f"{name} would misread rotated boxes with {type(calculator).__name__}. Give it "
            "iou_calculator=dict(type='mmext.RBboxOverlaps2D')."
        )
    # These need no trial, and building a shipped config then runs no kernel.
    if type(assigner).assign is MaxIoUAssigner.assign or takes_batches(assigner):
        return AssignerInterface()
    if takes_batches(assigner, TaskAlignedRotatedAssigner):
        return AssignerInterface(box_types=True, predictions=True, points=True)

    levels = "num_level_priors" in inspect.signature(assigner.assign).parameters
    failures = []
    for interface in (
        AssignerInterface(levels=levels),
        AssignerInterface(box_types=True, levels=levels),
        AssignerInterface(box_types=True, predictions=True, points=True, levels=levels),
        AssignerInterface(box_types=True, predictions=True, levels=levels),
    ):
        result = try_out(assigner, functools.partial(_matches, interface, strides, num_classes))
        if result is True:
            return interface
        failures.append(result or "no positive anchor")
    raise UserError(
        f"{name} did not match a rotated box that equals one of the anchors, with or without "
        f"predictions. It gave: {describe(*failures)}. If it is for horizontal "
        "boxes, use mmext.MaxIoUAssigner, mmext.TaskAlignedRotatedAssigner, "
        "mmdet.DynamicSoftLabelAssigner or mmrotate.RotatedATSSAssigner."
    )


def object_rows(match: Tensor, objects: Sequence[InstanceData]) -> Tensor:
    """Number ``[B, N]`` matches through the whole batch, from 1. Any but a positive's becomes 0."""
    rows, before = [], 0
    for image_match, image_objects in zip(match, objects, strict=True):
        rows.append((image_match + before) * (image_match > 0))
        before += len(image_objects)
    return torch.stack(rows)


def _finds_a_box_equal_to_itself(calculator: Any, device: str) -> bool:
    # Read as two corners, this box has no area.
    box = torch.tensor([[60.0, 50, 30, 20, 0]], device=device)
    return bool(calculator(box, box) > 0.5)


def _matches(
    interface: AssignerInterface, strides: Any, num_classes: int, assigner: Any, device: str
) -> bool:
    """Whether an object that equals an anchor, far from the origin, gets a positive."""
    sizes = [(_TRIAL_CELLS, _TRIAL_CELLS)] * len(strides)
    levels = RotatedAnchorGenerator(strides).grid_priors(sizes, device=device)
    anchors = torch.cat(levels)[None]
    logits = anchors.new_full((*anchors.shape[:2], num_classes), -1.0)
    candidates = Candidates(anchors, [len(level) for level in levels], strides, logits, anchors)
    box = anchors[:, 8 * _TRIAL_CELLS + 8].clone()
    objects = InstanceData(bboxes=box, labels=box.new_zeros(1, dtype=torch.int64))
    match, _ = interface.match(assigner, candidates, [objects], [None], [None])
    return bool((match > 0).any())

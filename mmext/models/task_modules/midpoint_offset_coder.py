"""Rotated boxes as differences from horizontal anchors (Oriented R-CNN, Xie et al. 2021)."""

import math
from collections.abc import Sequence

import torch
from mmdet.models.task_modules.coders import BaseBBoxCoder
from mmdet.structures.bbox import BaseBoxes
from torch import Tensor

from mmext.registry import TASK_UTILS
from mmext.structures import RotatedBoxes, boxes_to_corners, check_convention, regularize_boxes

from ..constants import constant
from .precision import to_float32

# An upright box has two top corners and two right ones. Looking for them at this slant, in radians,
# keeps rounding from deciding between the two.
_SLANT = 1e-4


@TASK_UTILS.register_module()
class MidpointOffsetCoder(BaseBBoxCoder):
    """Code a rotated box as ``(dx, dy, dw, dh, da, db)`` from an anchor ``(x1, y1, x2, y2)``.

    The first four are MMDetection's deltas to the upright rectangle round the box. ``da`` is how
    far right of that rectangle's middle the top corner lies, in its widths, and ``db`` how far
    below the middle the right corner lies, in its heights. An upright box has 0.5 for both.
    The arithmetic is float32 or better for any input.

    Args:
        target_means: Six numbers to subtract from the deltas.
        target_stds: Six numbers to divide them by then.
        angle_version: The convention of decoded boxes: ``'oc'``, ``'le90'`` or ``'le135'``.
        use_box_type: Whether :meth:`decode` gives :class:`RotatedBoxes` instead of a tensor.
    """

    encode_size = 6

    def __init__(
        self,
        target_means: Sequence[float] = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0),
        target_stds: Sequence[float] = (1.0, 1.0, 1.0, 1.0, 1.0, 1.0),
        angle_version: str = "oc",
        use_box_type: bool = True,
    ) -> None:
        super().__init__(use_box_type=use_box_type)
        if len(target_means) != 6 or len(target_stds) != 6 or min(target_stds) <= 0:
            raise ValueError(
                "MidpointOffsetCoder needs six target_means and six positive target_stds, "
                f"got {target_means} and {target_stds}."
            )
        self.means = tuple(target_means)
        self.stds = tuple(target_stds)
        self.angle_version = check_convention(angle_version)

    def encode(self, bboxes: Tensor | BaseBoxes, gt_bboxes: Tensor | BaseBoxes) -> Tensor:
        """Compute the deltas from anchors to targets.

        Args:
            bboxes: ``[N, 4]`` anchors.
            gt_bboxes: ``[N, 5]`` targets, at any angle.

        Returns:
            ``[N, 6]`` deltas.
        """
        anchors, targets = to_float32(bboxes), to_float32(gt_bboxes)
        if anchors.shape[1:] != (4,) or targets.shape != (len(anchors), 5):
            raise ValueError(
                "MidpointOffsetCoder.encode: bboxes must be [N, 4] and gt_bboxes [N, 5], "
                f"got {list(anchors.shape)} and {list(targets.shape)}."
            )
        center = targets[:, :2]
        # About the origin, a small box far from it keeps its precision.
        corners = boxes_to_corners(targets * constant((0, 0, 1, 1, 1), targets))
        x, y = corners.unbind(-1)
        half = corners.amax(dim=1)
        top = x.gather(1, (y - _SLANT * x).argmin(dim=1, keepdim=True))
        right = y.gather(1, (x + _SLANT * y).argmax(dim=1, keepdim=True))
        middle, sides = _middle_and_sides(anchors)
        shift, growth = (center - middle) / sides, (2 * half / sides).log()
        deltas = torch.cat([shift, growth, torch.cat([top, right], dim=1) / (2 * half)], dim=1)
        return (deltas - constant(self.means, deltas)) / constant(self.stds, deltas)

    def decode(
        self,
        bboxes: Tensor | BaseBoxes,
        pred_bboxes: Tensor,
        max_shape: Sequence[int] | None = None,
        wh_ratio_clip: float = 16 / 1000,
    ) -> Tensor | RotatedBoxes:
        """Apply deltas to anchors.

        Args:
            bboxes: ``[N, 4]`` anchors.
            pred_bboxes: ``[N, 6]`` deltas.
            max_shape: ``(height, width)`` of an image to keep the centres on.
            wh_ratio_clip: A side of the upright rectangle changes by this factor or its inverse
                at most.

        Returns:
            ``[N, 5]`` boxes in the convention.
        """
        anchors, deltas = to_float32(bboxes), to_float32(pred_bboxes)
        if anchors.shape[1:] != (4,) or deltas.shape != (len(anchors), 6):
            raise ValueError(
                "MidpointOffsetCoder.decode: bboxes must be [N, 4] and pred_bboxes [N, 6], "
                f"got {list(anchors.shape)} and {list(deltas.shape)}."
            )
        deltas = deltas * constant(self.stds, deltas) + constant(self.means, deltas)
        middle, sides = _middle_and_sides(anchors)
        most = abs(math.log(wh_ratio_clip))
        center = middle + sides * deltas[:, :2]
        half = sides * deltas[:, 2:4].clamp(-most, most).exp() / 2
        (x1, y1), (x2, y2) = (center - half).unbind(1), (center + half).unbind(1)
        x, y, width, height = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
        if max_shape is not None:
            x, y = x.clamp(0, max_shape[1] - 1), y.clamp(0, max_shape[0] - 1)

        # The two corners and their opposites make a parallelogram. With its shorter diagonal
        # stretched to the longer one, it is a rectangle.
        da, db = deltas[:, 4:].clamp(-0.5, 0.5).unbind(1)
        to_top = torch.atan2(-height / 2, da * width)
        to_right = torch.atan2(db * height, width / 2)
        diagonal = torch.hypot(2 * da * width, height).maximum(torch.hypot(width, 2 * db * height))
        spread = (to_right - to_top) / 2
        w, h = diagonal * spread.cos().abs(), diagonal * spread.sin().abs()
        boxes = torch.stack([x, y, w, h, to_top + spread], dim=1)
        boxes = regularize_boxes(boxes, self.angle_version)
        return RotatedBoxes(boxes, clone=False) if self.use_box_type else boxes


def _middle_and_sides(anchors: Tensor) -> tuple[Tensor, Tensor]:
    near, far = anchors[:, :2], anchors[:, 2:]
    return (near + far) / 2, far - near

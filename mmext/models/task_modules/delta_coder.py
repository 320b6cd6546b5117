"""Rotated boxes as differences from anchors."""

import math
from collections.abc import Sequence

import torch
from mmdet.models.task_modules.coders import BaseBBoxCoder
from mmdet.structures.bbox import BaseBoxes
from torch import Tensor

from mmext.registry import TASK_UTILS
from mmext.structures import RotatedBoxes, check_convention, normalize_angle, regularize_boxes

from ..constants import constant
from .precision import to_float32


@TASK_UTILS.register_module()
class DeltaXYWHTRBBoxCoder(BaseBBoxCoder):
    """Code a box as ``(dx, dy, dw, dh, dt)`` from an anchor, with MMRotate's arguments and results.

    ``dx`` and ``dy`` are the centre's shift in anchor sides, ``dw`` and ``dh`` the logarithms of
    the sides' ratios, and ``dt`` the difference of the angles. The arithmetic is float32 or better
    for any input.

    Args:
        target_means: Five numbers to subtract from the deltas.
        target_stds: Five numbers to divide them by then.
        angle_version: The convention: ``'oc'``, ``'le90'`` or ``'le135'``.
        norm_factor: If set, ``dt`` is in units of ``norm_factor * pi`` instead of radians.
        edge_swap: Whether to swap a target's sides when that needs the smaller rotation. Decoded
            boxes then have the longer side first.
        proj_xy: Whether the shift is along the anchor's axes instead of the image's.
        add_ctr_clamp: Whether decoding limits the shift along each axis to ``ctr_clamp`` pixels,
            and lets sides shrink without limit. MMRotate skips the first under ``proj_xy``.
        ctr_clamp: See ``add_ctr_clamp``.
        use_box_type: Whether :meth:`decode` gives :class:`RotatedBoxes` for five columns.

    Example:
        >>> import torch
        >>> from mmext.models import DeltaXYWHTRBBoxCoder
        >>> coder = DeltaXYWHTRBBoxCoder(angle_version="le90", use_box_type=False)
        >>> anchors = torch.tensor([[10.0, 10, 8, 4, 0]])
        >>> boxes = torch.tensor([[12.0, 10, 8, 4, 0.5]])
        >>> torch.allclose(coder.decode(anchors, coder.encode(anchors, boxes)), boxes)
        True
    """

    encode_size = 5

    def __init__(
        self,
        target_means: Sequence[float] = (0.0, 0.0, 0.0, 0.0, 0.0),
        target_stds: Sequence[float] = (1.0, 1.0, 1.0, 1.0, 1.0),
        angle_version: str = "oc",
        norm_factor: float | None = None,
        edge_swap: bool = False,
        proj_xy: bool = False,
        add_ctr_clamp: bool = False,
        ctr_clamp: float = 32,
        use_box_type: bool = True,
    ) -> None:
        super().__init__(use_box_type=use_box_type)
        if len(target_means) != 5 or len(target_stds) != 5 or min(target_stds) <= 0:
            raise ValueError(
                "DeltaXYWHTRBBoxCoder needs five target_means and five positive target_stds, "
                f"got {target_means} and {target_stds}."
            )
        self.means = tuple(target_means)
        self.stds = tuple(target_stds)
        self.angle_version = check_convention(angle_version)
        self.angle_unit = norm_factor * math.pi if norm_factor else 1.0
        self.edge_swap = edge_swap
        self.proj_xy = proj_xy
        self.add_ctr_clamp = add_ctr_clamp
        self.ctr_clamp = ctr_clamp

    def encode(self, bboxes: Tensor | BaseBoxes, gt_bboxes: Tensor | BaseBoxes) -> Tensor:
        """Compute the deltas from anchors to targets.

        Args:
            bboxes: ``[..., 5]`` anchors.
            gt_bboxes: ``[..., 5]`` targets, in any angle range.

        Returns:
            ``[..., 5]`` deltas.
        """
        anchors, targets = to_float32(bboxes), to_float32(gt_bboxes)
        if anchors.shape != targets.shape or anchors.size(-1) != 5:
            raise ValueError(
                "DeltaXYWHTRBBoxCoder.encode: bboxes and gt_bboxes must both be [N, 5], "
                f"got {list(anchors.shape)} and {list(targets.shape)}."
            )
        ax, ay, aw, ah, at = anchors.unbind(-1)
        x, y, w, h, angle = regularize_boxes(targets, self.angle_version).unbind(-1)
        dx, dy = x - ax, y - ay
        if self.proj_xy:
            dx, dy = _rotate(dx, dy, -at)
        turn = normalize_angle(angle - at, self.angle_version)
        if self.edge_swap:
            other = normalize_angle(angle - at + math.pi / 2, self.angle_version)
            w, h, turn = _swap_unless(turn.abs() < other.abs(), w, h, turn, other)
        deltas = torch.stack(
            [dx / aw, dy / ah, (w / aw).log(), (h / ah).log(), turn / self.angle_unit], dim=-1
        )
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
            bboxes: ``[..., 5]`` anchors.
            pred_bboxes: ``[..., 5]`` deltas, or ``[..., 5 * K]`` with K sets for each anchor.
            max_shape: ``(height, width)`` of an image to keep the centres on.
            wh_ratio_clip: A side changes by this factor or its inverse at most.

        Returns:
            Boxes in the shape of ``pred_bboxes``. They need not be regular: see
            :func:`regularize_boxes`.
        """
        anchors, deltas = to_float32(bboxes), to_float32(pred_bboxes)
        if anchors.shape != (*deltas.shape[:-1], 5) or deltas.size(-1) % 5:
            raise ValueError(
                "DeltaXYWHTRBBoxCoder.decode: bboxes must be [N, 5] and pred_bboxes [N, 5 * K], "
                f"got {list(anchors.shape)} and {list(deltas.shape)}."
            )
        deltas = deltas.unflatten(-1, (deltas.size(-1) // 5, 5))
        deltas = deltas * constant(self.stds, deltas) + constant(self.means, deltas)
        # Contiguous columns let the exponentials and sines run on whole vectors.
        dx, dy, dw, dh, turn = deltas.movedim(-1, 0).contiguous()
        ax, ay, aw, ah, at = anchors.movedim(-1, 0).contiguous().unsqueeze(-1)

        dx, dy = dx * aw, dy * ah
        if self.add_ctr_clamp:
            dx, dy = (shift.clamp(-self.ctr_clamp, self.ctr_clamp) for shift in (dx, dy))
        if self.proj_xy:
            dx, dy = _rotate(dx, dy, at)
        x, y = ax + dx, ay + dy
        if max_shape is not None:
            x, y = x.clamp(0, max_shape[1] - 1), y.clamp(0, max_shape[0] - 1)

        most = abs(math.log(wh_ratio_clip))
        least = None if self.add_ctr_clamp else -most
        w, h = aw * dw.clamp(least, most).exp(), ah * dh.clamp(least, most).exp()
        angle = normalize_angle(at + turn * self.angle_unit, self.angle_version)
        if self.edge_swap:
            w, h, angle = _swap_unless(w > h, w, h, angle, angle + math.pi / 2)
            angle = normalize_angle(angle, self.angle_version)

        boxes = torch.stack([x, y, w, h, angle], dim=-1).flatten(-2)
        if self.use_box_type and boxes.size(-1) == 5:
            return RotatedBoxes(boxes, clone=False)
        return boxes


def _rotate(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angle.cos(), angle.sin()
    return cos * x - sin * y, sin * x + cos * y


def _swap_unless(
    keep: Tensor, w: Tensor, h: Tensor, angle: Tensor, swapped_angle: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return w.where(keep, h), h.where(keep, w), angle.where(keep, swapped_angle)

"""MMDetection's anchors, written as rotated boxes."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.task_modules import AnchorGenerator
from mmdet.structures.bbox import convert_box_type
from torch import Tensor

from mmext.registry import TASK_UTILS
from mmext.structures import RotatedBoxes, check_convention, regularize_boxes
from mmext.utils.devices import to_device


@TASK_UTILS.register_module()
class RotatedAnchorGenerator(AnchorGenerator):
    """Upright anchors as ``(cx, cy, w, h, angle)``: MMRotate's ``FakeRotatedAnchorGenerator``.

    The defaults give S2ANet's anchors: one square a cell, four strides wide, centred on
    ``(x * stride, y * stride)``. Anchors are float32 or better, whatever type is asked for.

    Args:
        strides: Pixels per cell, for each level.
        ratios: Heights over widths.
        scales: Sides in strides; ``(4,)`` unless ``octave_base_scale`` is given.
        angle_version: The convention to write anchors in, or ``None`` for the angle 0. This sets a
            square's angle, and with it the order of ``AlignConv``'s taps, so it must match the
            checkpoint: ``'le135'`` gives ``pi/2`` as in MMRotate 1.x, and ``None`` gives the 0 that
            MMRotate 0.x trained with.
        use_box_type: Whether :meth:`grid_priors` gives :class:`RotatedBoxes` instead of tensors.
        **kwargs: The other arguments of MMDetection's ``AnchorGenerator``.

    Example:
        >>> from mmext.models import RotatedAnchorGenerator
        >>> RotatedAnchorGenerator(strides=[8]).grid_priors([(1, 2)], device="cpu")[0].tolist()
        [[0.0, 0.0, 32.0, 32.0, 0.0], [8.0, 0.0, 32.0, 32.0, 0.0]]
    """

    def __init__(
        self,
        strides: Sequence[int],
        ratios: Sequence[float] = (1.0,),
        scales: Sequence[float] | None = None,
        angle_version: str | None = None,
        use_box_type: bool = False,
        **kwargs: Any,
    ) -> None:
        if scales is None and kwargs.get("octave_base_scale") is None:
            scales = (4,)
        super().__init__(strides, ratios, scales, use_box_type=use_box_type, **kwargs)
        self.angle_version = None if angle_version is None else check_convention(angle_version)
        # Regularising before the shift keeps rounding from deciding which side is the longer.
        self._cell_anchors = [
            convert_box_type(corners, src_type="hbox", dst_type=RotatedBoxes)
            for corners in self.base_anchors
        ]
        if angle_version is not None:
            self._cell_anchors = [regularize_boxes(a, angle_version) for a in self._cell_anchors]

    def single_level_grid_priors(
        self,
        featmap_size: tuple[int, int],
        level_idx: int,
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cuda",
    ) -> Tensor | RotatedBoxes:
        """Generate all anchors of one level.

        Args:
            featmap_size: The level's ``(H, W)``, in cells.
            level_idx: The index of the level.
            dtype: The result's type. It is raised to at least float32.
            device: The result's device.

        Returns:
            ``[H * W * A, 5]``, by row, column and anchor.
        """
        rows, columns = (torch.arange(side, device=device) for side in featmap_size)
        stride_x, stride_y = self.strides[level_idx]
        y, x = torch.meshgrid(rows * stride_y, columns * stride_x, indexing="ij")
        shifts = torch.nn.functional.pad(torch.stack([x, y], dim=2), (0, 3))
        anchors = (self._anchors_of(level_idx, dtype, device) + shifts[:, :, None]).flatten(0, 2)
        return RotatedBoxes(anchors, clone=False) if self.use_box_type else anchors

    def sparse_priors(
        self,
        prior_idxs: Tensor,
        featmap_size: tuple[int, int],
        level_idx: int,
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cuda",
    ) -> Tensor:
        """Generate some of the anchors of one level.

        Args:
            prior_idxs: ``[K]`` indices into the level's anchors.
            featmap_size: The level's ``(H, W)``, in cells.
            level_idx: The index of the level.
            dtype: The result's type. It is raised to at least float32.
            device: The result's device.

        Returns:
            ``[K, 5]``.
        """
        anchors = self._anchors_of(level_idx, dtype, device)
        indices = prior_idxs.to(device)
        cell, width = indices // len(anchors), featmap_size[1]
        stride_x, stride_y = self.strides[level_idx]
        shifts = torch.stack([cell % width * stride_x, cell // width * stride_y], dim=1)
        return anchors[indices % len(anchors)] + torch.nn.functional.pad(shifts, (0, 3))

    def _anchors_of(self, level: int, dtype: torch.dtype, device: str | torch.device) -> Tensor:
        """Give the ``[A, 5]`` anchors of a level's first cell."""
        anchors = self._cell_anchors[level].to(torch.promote_types(dtype, torch.float32))
        return to_device(anchors, device)

"""Batched anchor generation and assignment, for the dense heads."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.structures.bbox import convert_box_type, get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from mmext.structures import RotatedBoxes
from mmext.utils import UserError

from ..task_modules import MaxIoUAssigner
from ..task_modules.precision import to_float32
from ..tracing import is_traced, is_transformed


class AnchorCache:
    """Keeps a generator's last anchors, since most batches have the size of the one before.

    Args:
        rotated: Whether to write horizontal anchors as rotated boxes, at the angle 0.
    """

    def __init__(self, rotated: bool = False) -> None:
        self._rotated = rotated
        self._last: tuple[object, Tensor] | None = None

    def get(
        self, generator: Any, maps: Sequence[Tensor], dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Give the ``[N, 4 or 5]`` anchors of some maps. The caller must not change them."""
        sizes, device = map_sizes(maps), maps[0].device
        # A tracer's tensors must not outlive it, and its graph must not depend on the cache.
        tracing = is_traced() or is_transformed()
        last = None if tracing else self._last
        if last is not None and last[0] == (sizes, dtype, device):
            return last[1]
        levels = generator.grid_priors(sizes, dtype=dtype, device=device)
        anchors = torch.cat([get_box_tensor(level) for level in levels])
        if self._rotated and anchors.size(1) == 4:
            anchors = convert_box_type(anchors, src_type="hbox", dst_type=RotatedBoxes)
        if not tracing:
            # Autograd could not save a tensor that was made in inference mode.
            with torch.inference_mode(False):
                anchors = anchors.clone()
            self._last = ((sizes, dtype, device), anchors)
        return anchors


def check_anchor_counts(head: Any) -> None:
    """Refuse a generator whose levels differ in their anchors a cell, as SSD's do."""
    counts = head.prior_generator.num_base_priors
    if len(set(counts)) > 1:
        raise UserError(
            f"{type(head).__name__} has one set of layers for all levels, but its anchor_generator "
            f"gives them {counts} anchors a cell. Give every level as many ratios and sizes."
        )


def check_levels(head: Any, maps: Sequence[Tensor]) -> None:
    """Refuse feature maps that are not one for each of a head's strides."""
    if len(maps) != head.prior_generator.num_levels:
        raise UserError(
            f"{type(head).__name__} has {head.prior_generator.num_levels} strides but got "
            f"{len(maps)} feature levels. Give it a stride for each of the neck's num_outs."
        )


def map_sizes(maps: Sequence[Tensor]) -> list[tuple[int, ...]]:
    """Give each level's rows and columns."""
    return [tuple(level.shape[2:]) for level in maps]


def flatten_levels(maps: Sequence[Tensor], columns: int) -> Tensor:
    """Join ``[B, A * columns, H, W]`` maps into ``[B, N, columns]``, in float32 or better."""
    rows = [level.permute(0, 2, 3, 1).reshape(level.size(0), -1, columns) for level in maps]
    return to_float32(torch.cat(rows, dim=1))


def unpadded_anchors(generator: Any, maps: Sequence[Tensor], meta: dict) -> Tensor | None:
    """Mark the anchors that lie on an image, not on the batch's padding; ``None`` if all do."""
    sizes, shape = map_sizes(maps), meta.get("pad_shape")
    if shape is None or all(
        (rows - 1) * stride_y < shape[0] and (columns - 1) * stride_x < shape[1]
        for (rows, columns), (stride_x, stride_y) in zip(sizes, generator.strides, strict=True)
    ):
        return None
    return torch.cat(generator.valid_flags(sizes, shape, maps[0].device))


def match_anchors(
    assigner: Any,
    anchors: Tensor,
    objects: Sequence[InstanceData],
    ignored: Sequence[InstanceData | None],
    usable: Sequence[Tensor | None],
) -> Tensor:
    """Match a batch's anchors to its objects, with any assigner.

    Args:
        assigner: mmext's takes the batch at once, and any other an image at a time.
        anchors: ``[B, N, 4 or 5]``.
        objects: Each image's ``bboxes`` and ``labels``.
        ignored: Each image's ignored regions, or ``None``.
        usable: For each image, bool ``[N]`` for the anchors that take part, or ``None`` for all.

    Returns:
        ``[B, N]`` matches: the number of an object in its image, from 1, or 0 for background, or
        -1 for left out.
    """
    if not takes_batches(assigner):
        images = zip(anchors, objects, ignored, usable, strict=True)
        return torch.stack([_match_image(assigner, *image) for image in images])
    masks = stack_masks(usable, anchors)
    regions = [None if one is None else one.get("bboxes") for one in ignored]
    return assigner.assign_batch(anchors, [one.bboxes for one in objects], regions, masks)[0]


def stack_masks(usable: Sequence[Tensor | None], anchors: Tensor) -> Tensor | None:
    """Join the images' masks of ``[B, N, ...]`` anchors into ``[B, N]``, if any image has one."""
    if all(mask is None for mask in usable):
        return None
    every = anchors.new_ones(anchors.size(1), dtype=torch.bool)
    return torch.stack([every if mask is None else mask for mask in usable])


def takes_batches(assigner: Any, kind: Any = MaxIoUAssigner) -> bool:
    """Whether ``kind.assign_batch`` may serve: a replaced ``assign`` must not be bypassed."""
    if not isinstance(assigner, kind):
        return False
    wrapped_alone = "assign" in vars(assigner) and "assign_batch" not in vars(assigner)
    return type(assigner).assign is kind.assign and not wrapped_alone


def _match_image(
    assigner: Any,
    anchors: Tensor,
    objects: InstanceData,
    ignored: InstanceData | None,
    usable: Tensor | None,
) -> Tensor:
    if usable is None:
        return assigner.assign(InstanceData(priors=anchors), objects, ignored).gt_inds
    match = assigner.assign(InstanceData(priors=anchors[usable]), objects, ignored).gt_inds
    return match.new_full(usable.shape, -1).masked_scatter_(usable, match)

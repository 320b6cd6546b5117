"""Joining the detections of an image's tiles."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch

from mmext import ops
from mmext.datasets.tiling import parse_tile_name
from mmext.utils import UserError

from .instances import Detections
from .matching import concatenate_images


def locate_tile(name: str) -> tuple[str, float, int, int]:
    """Return what :func:`parse_tile_name` does, or raise :class:`UserError` for another name."""
    if (parsed := parse_tile_name(name)) is None:
        raise UserError(
            f"merge_patches needs tiles named as IMAGE__SIZE__X___Y (P0001__1024__0___824), got "
            f"{name!r}. For images that are not tiles, set merge_patches=False."
        )
    return parsed


def merge_patches(
    patches: Iterable[tuple[str, Detections]], iou_thr: float = 0.1
) -> list[tuple[str, Detections]]:
    """Move tiles' detections into their whole images, and remove duplicates by per-class NMS.

    The name is MMRotate's, which calls a tile a patch. ``merge_tiles`` is the same function.

    Args:
        patches: Each tile's name, as ``IMAGE__SIDE__LEFT___TOP``, and its detections in the
            tile's pixels. A ``SIDE`` below 32 is the DOTA devkit's resize rate.
        iou_thr: The IoU threshold of the NMS.

    Returns:
        Each image's name and its detections, in the image's pixels and by falling score.

    Raises:
        UserError: A name is not a tile's.

    Example:
        >>> import numpy as np
        >>> def ship(x, score):
        ...     return Detections(np.array([[x, 50, 40, 10, 0]]), np.array([0]), np.array([score]))
        >>> tiles = [("P1__1024__0___0", ship(900, 0.8)), ("P1__1024__824___0", ship(76, 0.9))]
        >>> ((name, merged),) = merge_patches(tiles)
        >>> name, merged.boxes.tolist(), merged.scores.tolist()
        ('P1', [[900.0, 50.0, 40.0, 10.0, 0.0]], [0.9])
    """
    groups: dict[str, list[Detections]] = defaultdict(list)
    for name, found in patches:
        image, rate, x, y = locate_tile(name)
        boxes = found.boxes.astype(np.float32)
        boxes[:, :2] += (x, y)
        boxes[:, :4] /= rate
        groups[image].append(replace(found, boxes=boxes))

    merged = []
    for image, group in groups.items():
        boxes, labels, _ = concatenate_images(group)
        scores = np.concatenate([found.scores for found in group])
        tensors = torch.from_numpy(boxes), torch.from_numpy(scores).float()
        keep = ops.nms_rotated(*tensors, iou_thr, labels=torch.from_numpy(labels))[1].numpy()
        joined = Detections(boxes, labels, scores, group[0].heading_labels)
        merged.append((image, joined.select(keep)))
    return merged


merge_tiles = merge_patches
"""Another name for :func:`merge_patches`."""

"""Joining the detections of an image's tiles."""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch

from mmext import ops
from mmext.datasets.tiling import LEAST_TILE_SIDE
from mmext.utils import UserError

from .instances import Detections

# The devkit's splitter writes a resize rate in the second field (P0001__0.5__0___824), and
# MMRotate's the side of the tile (P0001__1024__0___824).
_PATCH_NAME = re.compile(r"(.+)__(\d+(?:\.\d+)?)__(\d+)___(\d+)")


def parse_patch_name(name: str) -> tuple[str, float, int, int]:
    """Return the whole image's name, the rate at which it was resized, and the tile's x and y."""
    match = _PATCH_NAME.fullmatch(name)
    if match is None or float(match[2]) == 0:
        raise UserError(
            f"merge_patches needs tiles named as IMAGE__SIZE__X___Y (P0001__1024__0___824), got "
            f"{name!r}. For images that are not tiles, set merge_patches=False."
        )
    rate = float(match[2]) if float(match[2]) < LEAST_TILE_SIDE else 1.0
    return match[1], rate, int(match[3]), int(match[4])


def merge_patches(
    patches: Iterable[tuple[str, Detections]], iou_thr: float = 0.1
) -> list[tuple[str, Detections]]:
    """Move named tiles' detections into their whole images, and thin them by NMS within a class."""
    groups: dict[str, list[Detections]] = defaultdict(list)
    for name, found in patches:
        image, rate, x, y = parse_patch_name(name)
        boxes = found.boxes.astype(np.float32)
        boxes[:, :2] += (x, y)
        boxes[:, :4] /= rate
        groups[image].append(Detections(boxes, found.labels, found.scores))

    merged = []
    for image, group in groups.items():
        boxes = np.concatenate([found.boxes for found in group])
        labels = np.concatenate([found.labels for found in group])
        scores = np.concatenate([found.scores for found in group])
        _, kept = ops.nms_rotated(
            torch.from_numpy(boxes),
            torch.from_numpy(scores).float(),
            iou_thr,
            labels=torch.from_numpy(labels),
        )
        keep = kept.numpy()
        merged.append((image, Detections(boxes[keep], labels[keep], scores[keep])))
    return merged

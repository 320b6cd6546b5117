"""Choosing the scale, the crop and the length of a short training run from the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmext.datasets.tiling import OVERLAP, TILE_SIZE

from .annotations import SplitAnnotations

# The smallest and the largest anchor of configs/_base_/own_data.py, in pixels.
_MIN_ANCHOR, _MAX_ANCHOR = 32, 128
# A step on eight crops of this side takes about a second on two cores.
_CROP_SIZE, _MAX_CROP_SIZE, _BATCH = 224, 384, 8
# Decoding a larger image for each crop, or scoring it uncut, would be too slow.
_MAX_PIXELS = 10**7


@dataclass(frozen=True)
class TrainSettings:
    """The settings that depend on the data.

    Attributes:
        scale: The factor from the images to the network's input.
        crop_size: The side of a training crop, in the network's input.
        batch_size: The number of crops in a step.
        iterations: Steps in all.
        rotate: Whether crops are rotated at random, which is wrong if the labels are all upright.
        detections: ``max_per_img``, the most detections that an image may get.
        tiles: The side and the overlap in the images' pixels, if they are to be cut up first.
    """

    scale: float
    crop_size: int
    batch_size: int
    iterations: int
    rotate: bool
    detections: int
    tiles: tuple[int, int] | None


def choose_train_settings(
    training: SplitAnnotations, others: Sequence[SplitAnnotations]
) -> TrainSettings:
    """Fit the settings to a training split with usable objects, and to those that are scored."""
    boxes = training.boxes[training.usable]
    sizes = boxes[:, 2:4].prod(axis=1) ** 0.5
    typical, length = np.median(sizes), np.percentile(boxes[:, 2], 95)
    side = np.nanmedian(training.sizes.max(axis=1))
    # Small objects are cheap to train on: bring the typical one to the smallest anchor, but do
    # not shrink the image below a crop. The largest must still fit an anchor and a crop.
    wanted = max(_MIN_ANCHOR / typical, min(_CROP_SIZE / side, 1))
    fits = min(1.25 * _MAX_ANCHOR / np.percentile(sizes, 95), 0.7 * _MAX_CROP_SIZE / length)
    scale = float(f"{min(wanted, max(fits, _MIN_ANCHOR / 2 / typical), 2):.2g}")
    crop_size = max(min(_CROP_SIZE, side * scale), 1.4 * length * scale)
    crop_size = int(np.clip(32 * math.ceil(crop_size / 32), 96, _MAX_CROP_SIZE))
    splits = [training, *others]
    extents = np.concatenate([anns.sizes for anns in splits])
    # A tile holds a rotated crop at its least scale, and some tile shows each object whole.
    tile = max(TILE_SIZE, 128 * math.ceil(2 * crop_size / scale / 128))
    overlap = int(np.clip(length, OVERLAP, tile // 2))
    large = extents.prod(axis=1) * max(scale, 1) ** 2 > _MAX_PIXELS
    tiled = (large & (extents.max(axis=1) > 1.5 * tile)).any()
    most_objects = max(np.bincount(anns.image_index).max(initial=0) for anns in splits)
    return TrainSettings(
        scale=scale,
        crop_size=crop_size,
        batch_size=int(np.clip(round(_BATCH * (_CROP_SIZE / crop_size) ** 2), 4, _BATCH)),
        iterations=100 * min(3 + round(len(boxes) / 300), 14),
        rotate=bool(np.mean(np.abs(np.sin(2 * boxes[:, 4])) > 0.02) > 0.02),
        detections=100 * int(np.clip(math.ceil(most_objects / 50), 3, 20)),
        tiles=(tile, overlap) if tiled else None,
    )

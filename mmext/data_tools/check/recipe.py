"""Choosing the scale, the window and the length of a short training run from the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmext.datasets.tiling import OVERLAP, TILE_SIZE

from .survey import Survey

# The smallest and the largest anchor of configs/_base_/own_data.py, in pixels.
_SMALLEST, _LARGEST = 32, 128
# A step on eight windows of this side takes about a second on two cores.
_WINDOW, _WIDEST_WINDOW, _BATCH = 224, 384, 8
# Decoding a larger image for each window, or scoring it whole, would cost too much.
_MOST_PIXELS = 10**7


@dataclass(frozen=True)
class Recipe:
    """The settings that depend on the data.

    Attributes:
        scale: The factor from the images to the network's input.
        window: The side of a training window, in the network's input.
        batch_size: Windows a step.
        iterations: Steps in all.
        rotate: Whether windows turn freely, which is wrong if the labels are all upright.
        detections: The most that an image may get.
        tiles: The side and the overlap in the images' pixels, if they are to be cut up first.
    """

    scale: float
    window: int
    batch_size: int
    iterations: int
    rotate: bool
    detections: int
    tiles: tuple[int, int] | None


def choose_recipe(training: Survey, others: Sequence[Survey]) -> Recipe:
    """Fit the settings to a training split with usable objects, and to those that are scored."""
    boxes = training.boxes[training.usable]
    sizes = boxes[:, 2:4].prod(axis=1) ** 0.5
    typical, length = np.median(sizes), np.percentile(boxes[:, 2], 95)
    side = np.nanmedian(training.sizes.max(axis=1))
    # Small objects are cheap to train on: bring the typical one to the smallest anchor, but do
    # not shrink the image below a window. The largest must still fit an anchor and a window.
    wanted = max(_SMALLEST / typical, min(_WINDOW / side, 1))
    fits = min(1.25 * _LARGEST / np.percentile(sizes, 95), 0.7 * _WIDEST_WINDOW / length)
    scale = float(f"{min(wanted, max(fits, _SMALLEST / 2 / typical), 2):.2g}")
    window = max(min(_WINDOW, side * scale), 1.4 * length * scale)
    window = int(np.clip(32 * math.ceil(window / 32), 96, _WIDEST_WINDOW))
    everything = [training, *others]
    extents = np.concatenate([survey.sizes for survey in everything])
    # A tile holds a turned window at its least scale, and some tile shows each object whole.
    tile = max(TILE_SIZE, 128 * math.ceil(2 * window / scale / 128))
    overlap = int(np.clip(length, OVERLAP, tile // 2))
    large = extents.prod(axis=1) * max(scale, 1) ** 2 > _MOST_PIXELS
    tiled = (large & (extents.max(axis=1) > 1.5 * tile)).any()
    crowd = max(np.bincount(survey.image).max(initial=0) for survey in everything)
    return Recipe(
        scale=scale,
        window=window,
        batch_size=int(np.clip(round(_BATCH * (_WINDOW / window) ** 2), 4, _BATCH)),
        iterations=100 * min(3 + round(len(boxes) / 300), 14),
        rotate=bool(np.mean(np.abs(np.sin(2 * boxes[:, 4])) > 0.02) > 0.02),
        detections=100 * int(np.clip(math.ceil(crowd / 50), 3, 20)),
        tiles=(tile, overlap) if tiled else None,
    )

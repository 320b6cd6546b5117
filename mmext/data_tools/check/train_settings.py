"""Choosing the scale, the crops, the levels and the length of a training run from the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mmext import ops
from mmext.datasets.tiling import OVERLAP, TILE_SIZE

from .annotations import SplitAnnotations, evenly_spaced

# Decoding a larger image for each crop, or scoring it uncut, would be too slow.
_MAX_PIXELS = 10**7
# An image is not shrunk below this side, unless its objects are too large.
_LEAST_SIDE = 224
# Fewer objects than this show no habit of their labellers.
_ENOUGH = 20


@dataclass(frozen=True)
class Budget:
    """What a model and a device can afford. Lengths are in the pixels of the network's input.

    Attributes:
        typical: The size that the median object is brought to.
        largest: The size that all but the largest objects are kept below.
        crops: The least and the greatest side of a crop.
        batch_size: The crops in a step, if they are small.
        work: The pixels that a run trains on, as a multiple of a CPU's.
    """

    typical: int
    largest: int
    crops: tuple[int, int]
    batch_size: int
    work: int = 1


CPU = Budget(typical=32, largest=160, crops=(128, 384), batch_size=8)
# Most stock models have no level below a stride of 8, and no anchor below 32 px.
STOCK_ON_CPU = Budget(typical=32, largest=160, crops=(224, 384), batch_size=8)
GPU = Budget(typical=48, largest=320, crops=(384, 768), batch_size=16, work=40)


@dataclass(frozen=True)
class TrainSettings:
    """The settings that depend on the data.

    Attributes:
        scale: The factor from the images to the network's input.
        side: The median image's longer side, in its own pixels.
        crop_size: The side of a training crop, in the network's input.
        batch_size: The number of crops in a step.
        iterations: Steps in all.
        rotate: Whether crops are rotated at random, which is wrong if the labels are all upright.
        has_top: Whether a class mostly stands one way, so that a turned image is not like the rest.
        upright_at_edges: Whether the labels give upright boxes to the objects that an edge cuts.
        oversample: ``ClassBalancedDataset``'s threshold, if a class is in far fewer images.
        class_weights: How much more often each class is cut out than the commonest, if any is.
        strides: The first and the last level that the objects need.
        nms: The IoU above which two detections are of one object.
        detections: ``max_per_img``, the most detections that an image may get.
        tiles: The side and the overlap in the images' pixels, if they are to be cut up first.
    """

    scale: float
    side: float
    crop_size: int
    batch_size: int
    iterations: int
    rotate: bool
    has_top: bool
    upright_at_edges: bool
    oversample: float | None
    class_weights: tuple[float, ...] | None
    strides: tuple[int, int]
    nms: float
    detections: int
    tiles: tuple[int, int] | None

    def test_scale(self, pad_size_divisor: int) -> float:
        """The scale for whole images: up to 2% lower, if that spares the longer side padding."""
        side = round(self.side * self.scale)
        spare = side % pad_size_divisor
        if self.tiles or self.scale == 1 or not 0 < spare <= 0.02 * side:
            return self.scale
        return math.floor(1e4 * (side - spare) / self.side) / 1e4


def choose_train_settings(
    training: SplitAnnotations, others: Sequence[SplitAnnotations], budget: Budget = CPU
) -> TrainSettings:
    """Fit the settings to a training split with usable objects, and to those that are scored."""
    boxes = training.boxes[training.usable]
    sizes = boxes[:, 2:4].prod(axis=1) ** 0.5
    typical, length = np.median(sizes), np.percentile(boxes[:, 2], 95)
    side = np.nanmedian(training.sizes.max(axis=1))
    least_crop, most_crop = budget.crops
    # Small objects are cheap to train on. The largest must still fit a crop and the network's view.
    wanted = max(budget.typical / typical, min(max(_LEAST_SIDE, least_crop) / side, 1))
    fits = min(budget.largest / np.percentile(sizes, 95), 0.7 * most_crop / length)
    scale = float(f"{min(wanted, max(fits, 16 / typical), 2):.2g}")
    if abs(scale - 1) < 0.06:  # Resampling would only blur.
        scale = 1.0
    crop_size = max(min(least_crop, side * scale), 1.4 * length * scale)
    crop_size = int(np.clip(32 * math.ceil(crop_size / 32), 96, most_crop))
    batch_size = round(budget.batch_size * (least_crop / crop_size) ** 2)
    batch_size = int(np.clip(batch_size, budget.batch_size // 2, budget.batch_size))
    pixels = budget.work * 40e6 * min(3 + len(boxes) / 300, 14)

    splits = [training, *others]
    extents = np.concatenate([anns.sizes for anns in splits])
    # A tile holds a rotated crop at its least scale, and some tile shows each object whole.
    tile = max(TILE_SIZE, 128 * math.ceil(2 * crop_size / scale / 128))
    overlap = int(np.clip(length, OVERLAP, tile // 2))
    large = extents.prod(axis=1) * max(scale, 1) ** 2 > _MAX_PIXELS
    tiled = (large & (extents.max(axis=1) > 1.5 * tile)).any()
    most_objects = max(np.bincount(anns.image_index).max(initial=0) for anns in splits)
    hundreds = int(np.clip(math.ceil(most_objects / 50), 3, 20))
    if not tiled:  # An image is then scored whole, and all of its objects must fit.
        hundreds = max(hundreds, math.ceil(1.25 * most_objects / 100))

    upright, cut = np.abs(np.sin(2 * boxes[:, 4])) <= 0.02, _at_an_edge(training)
    # An object should be two cells wide, and three stages see about 128 px.
    finest = 8 if np.percentile(boxes[:, 3], 10) * scale >= 16 else 4
    coarsest = 32 if length * scale > 128 else 16
    return TrainSettings(
        scale=scale,
        side=float(side),
        crop_size=crop_size,
        batch_size=batch_size,
        iterations=100 * max(round(pixels / (batch_size * crop_size**2) / 100), 3),
        rotate=bool(upright.mean() < 0.98),
        has_top=_has_top(boxes[~cut], training.labels[training.usable][~cut]),
        upright_at_edges=bool(cut.sum() >= _ENOUGH and upright[cut].mean() > 0.6),
        oversample=_oversample(training),
        class_weights=_class_weights(training),
        strides=(finest, coarsest),
        nms=_nms_threshold(training),
        detections=100 * hundreds,
        tiles=(tile, overlap) if tiled else None,
    )


def _at_an_edge(anns: SplitAnnotations) -> np.ndarray:
    """Mark the usable objects that come within 3 px of their image's edge."""
    corners, extents = anns.corners[anns.usable], anns.sizes[anns.image_index[anns.usable]]
    return np.asarray(((corners < 3) | (corners > extents[:, None] - 3)).any(axis=(1, 2)))


def _has_top(boxes: np.ndarray, labels: np.ndarray) -> bool:
    """Whether three quarters of some class's objects lie within 20 degrees of one image axis."""
    elongated, counts = boxes[:, 2] > 1.1 * boxes[:, 3], np.bincount(labels)
    for along in (np.cos, np.sin):
        lying = elongated & (np.abs(along(boxes[:, 4])) > math.cos(math.radians(20)))
        if ((np.bincount(labels, lying) >= 0.75 * counts) & (counts >= _ENOUGH)).any():
            return True
    return False


def _oversample(anns: SplitAnnotations) -> float | None:
    """The commonest class's share of the images, if another's is under half of that."""
    pairs = np.unique(np.stack([anns.labels, anns.image_index])[:, anns.usable], axis=1)
    images = np.unique(pairs[0], return_counts=True)[1]
    if 2 * images.min() >= images.max():
        return None
    # Rounded down, or that class would be repeated too.
    return max(math.floor(1000 * images.max() / len(anns.images)), 1) / 1000


def _class_weights(anns: SplitAnnotations) -> tuple[float, ...] | None:
    """The root of how much rarer each class is than the commonest, up to 3."""
    counts = np.bincount(anns.labels[anns.usable], minlength=len(anns.classes))
    weights = np.sqrt(counts.max() / counts.clip(min=1)).clip(max=3).round(1)
    return tuple(weights.tolist()) if weights.max() >= 1.5 else None


def _nms_threshold(anns: SplitAnnotations) -> float:
    """A little above the IoU that nearly no object has with a neighbour of its class."""
    images, nearest = list(anns.nonempty_images()), []
    for index in evenly_spaced(len(images), 300):
        rows = images[index][1][:2000]
        boxes, labels = torch.from_numpy(anns.boxes[rows]), torch.from_numpy(anns.labels[rows])
        ious = ops.box_iou_rotated(boxes, boxes)
        # This leaves out each object itself, and any that was labelled twice.
        nearest += (ious * (ious < 0.9) * (labels == labels[:, None])).amax(dim=1).tolist()
    return round(float(np.clip(np.percentile(nearest, 99) + 0.1, 0.4, 0.7)), 2)

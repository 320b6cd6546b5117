"""Matching each detection to the object that it overlaps most, for all images at once."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from mmext import ops

from .instances import Detections, GroundTruth

# Pairs are processed in blocks of this many, which fit the cache. One detection's are never split.
_MAX_PAIRS = 2**16
_X_BITS = 24


def best_matches(images: Sequence[tuple[Detections, GroundTruth]]) -> tuple[np.ndarray, np.ndarray]:
    """Give each detection's greatest IoU with an object of its image and class, and that object.

    Detections and objects are numbered through all images. Of equally near objects the first wins,
    and at an IoU of 0 the object means nothing.
    """
    boxes, labels, image_ids = concatenate_images([found for found, _ in images])
    objects, object_labels, object_images = concatenate_images([truth for _, truth in images])
    classes = np.hstack([labels, object_labels])
    span = classes.max(initial=0) - classes.min(initial=0) + 1

    # With the objects sorted by image, class and x, those near a detection are one slice.
    keys = _sort_keys(object_images * span + object_labels, objects[:, 0])
    order = np.argsort(keys)
    keys, objects = keys[order], objects[order]
    radii, object_radii = _radii(boxes), _radii(objects)
    largest = np.zeros(len(images))
    np.maximum.at(largest, object_images[order], object_radii)
    groups, reach = image_ids * span + labels, radii + largest[image_ids]
    firsts = np.searchsorted(keys, _sort_keys(groups, boxes[:, 0] - reach))
    ends = np.searchsorted(keys, _sort_keys(groups, boxes[:, 0] + reach), side="right")

    overlaps = np.zeros(len(boxes), np.float32)
    targets = np.full(len(boxes), len(objects))
    ys, object_ys = boxes[:, 1].astype(np.float64), objects[:, 1].astype(np.float64)
    for rows, columns in _pair_blocks(firsts, ends):
        with np.errstate(invalid="ignore"):
            distances = np.abs(ys[rows] - object_ys[columns])
        near = np.flatnonzero(distances <= radii[rows] + object_radii[columns])
        rows, columns = rows[near], columns[near]
        pair = torch.from_numpy(boxes.take(rows, 0)), torch.from_numpy(objects.take(columns, 0))
        iou = ops.box_iou_rotated(*pair, aligned=True).numpy()
        np.maximum.at(overlaps, rows, iou)
        best = np.flatnonzero(iou == overlaps[rows])
        np.minimum.at(targets, rows[best], order[columns[best]])
    return overlaps, targets


def concatenate_images(parts: Sequence[Detections | GroundTruth]) -> tuple[np.ndarray, ...]:
    """Concatenate the images' boxes and labels, and give the index of each box's image."""
    boxes = np.concatenate([part.boxes.reshape(-1, 5) for part in parts], dtype=np.float32)
    labels = np.concatenate([part.labels for part in parts]).astype(np.int64, copy=False)
    return boxes, labels, np.repeat(np.arange(len(parts)), [len(part.labels) for part in parts])


def _radii(boxes: np.ndarray) -> np.ndarray:
    """Give half of each diagonal, or 0 if that is not finite: such a box overlaps nothing."""
    width, height = boxes[:, 2].astype(np.float64), boxes[:, 3].astype(np.float64)
    radii = np.sqrt(width * width + height * height) / 2
    return np.where(np.isfinite(radii), radii, 0)


def _sort_keys(groups: np.ndarray, xs: np.ndarray) -> np.ndarray:
    """Pack the group and the truncated x into one integer sort key."""
    limit = 2 ** (_X_BITS - 1) - 1
    return groups * 2**_X_BITS + np.fmin(np.fmax(xs, -limit), limit).astype(np.int64)


def _pair_blocks(firsts: np.ndarray, ends: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, in blocks of whole rows, each row with each column from its first to its end."""
    counts = ends - firsts
    before = np.concatenate([[0], np.cumsum(counts)])
    start = 0
    while start < len(counts):
        fitting = np.searchsorted(before, before[start] + _MAX_PAIRS, side="right") - 1
        stop = max(int(fitting), start + 1)
        rows = np.repeat(np.arange(start, stop), counts[start:stop])
        yield rows, np.arange(before[start], before[stop]) - before[rows] + firsts[rows]
        start = stop

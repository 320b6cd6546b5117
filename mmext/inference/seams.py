"""Merging the detections of overlapping tiles, so that an object on a seam is found once.

A seam is a tile's edge that is not the image's border. It can cut an object, and NMS cannot remove
the fragment: that has a low IoU with the whole object, and a threshold low enough to catch it
removes close neighbours too. So two tiles' boxes are compared only inside the region that both
tiles show, and are paired one to one. Boxes of one tile never compete: the model's own NMS has
already been applied to them.
"""

import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import torch

from mmext import ops
from mmext.evaluation.instances import Detections
from mmext.evaluation.matching import concatenate_images
from mmext.structures import boxes_to_corners
from mmext.structures.heading import face_towards

# The least IoU, inside two tiles' overlap, of two boxes of one object. It is low because a box of
# ten pixels moves by much of its size between tiles. Boxes of different classes must agree better.
_MIN_IOU = 0.2
_MIN_IOU_ACROSS_CLASSES = 0.5


def join_tiles(
    tiles: np.ndarray, per_tile: Sequence[Detections], *, margin: float, horizontal: bool = False
) -> Detections:
    """Return an image's detections, the best first, from those of its tiles.

    An object gets the box of the tile in which it is farthest from a seam. If no tile shows all of
    it, it gets the minimum-area rectangle around its fragments, and the heading of the surest.

    Args:
        tiles: ``[T, 4]``, each tile's ``(left, top, right, bottom)`` in the image.
        per_tile: Each tile's detections, in the image's pixels.
        margin: A box this near to a seam may be a fragment. It is dropped if another tile shows
            that place clear of its own seams and has no box to match.
        horizontal: The boxes are a horizontal detector's, so merged ones must be horizontal too.
    """
    bounds = _extend_borders(tiles)
    boxes, labels, tile_ids = concatenate_images(per_tile)
    scores = np.concatenate([found.scores for found in per_tile])
    corners = boxes_to_corners(torch.from_numpy(boxes)).numpy()
    extents = np.hstack([corners.min(axis=1), corners.max(axis=1)])
    distance = _seam_distance(extents, bounds[tile_ids])
    kept = np.ones(len(boxes), bool)
    # A tile without data has not been through the model.
    heading_labels = max(found.heading_labels for found in per_tile)

    for group in _link_pairs(_candidate_pairs(bounds, per_tile), tile_ids):
        extent = np.hstack([extents[group, :2].min(axis=0), extents[group, 2:].max(axis=0)])
        distances = _seam_distance(extent, bounds[tile_ids[group]])
        best = group[distances.argmax()]
        if distances.max() < 0:
            by_area = group[np.argsort(-boxes[group, 2] * boxes[group, 3], kind="stable")]
            parts = by_area[_needed_fragments(extents[by_area], bounds[tile_ids[by_area]])]
            best = parts[scores[parts].argmax()]
            whole = _enclosing_box(corners[parts].reshape(-1, 2), horizontal)
            if labels[best] in heading_labels:
                whole = face_towards(torch.from_numpy(whole), torch.tensor(boxes[best, 4])).numpy()
            boxes[best] = whole
        kept[group] = group == best
        extents[best], distance[best] = extent, distances.max()

    for index in np.flatnonzero(kept & (distance < margin)):
        kept[index] = _seam_distance(extents[index], bounds).max() < margin
    order = np.flatnonzero(kept)[np.argsort(-scores[kept], kind="stable")]
    return Detections(boxes, labels, scores, heading_labels).select(order)


def _extend_borders(tiles: np.ndarray) -> np.ndarray:
    """Move the sides that lie on the image's border far out, since they are no seams."""
    low, high = tiles[:, :2], tiles[:, 2:]
    far = (high - low).max()
    return np.hstack([low - far * (low == low.min(0)), high + far * (high == high.max(0))])


def _seam_distance(extents: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The distance from ``(x1, y1, x2, y2)`` boxes to a tile's nearest side; negative across it."""
    return ((extents - bounds) * (1, 1, -1, -1)).min(axis=-1)


def _candidate_pairs(bounds: np.ndarray, per_tile: Sequence[Detections]) -> list[list[int]]:
    """The pairs of detections that may be one object, the likeliest first."""
    starts = np.cumsum([0, *(len(found.boxes) for found in per_tile)])
    pairs, ranks = [np.empty((0, 2), np.int64)], [np.empty(0)]
    for a, b, shared in _overlapping_tiles(bounds, np.flatnonzero(np.diff(starts))):
        rows, columns, iou = _iou_within(shared, per_tile[a].boxes, per_tile[b].boxes)
        same_class = per_tile[a].labels[rows] == per_tile[b].labels[columns]
        likely = iou >= np.where(same_class, _MIN_IOU, _MIN_IOU_ACROSS_CLASSES)
        # Weigh the scores a little, so that a weak duplicate does not take a strong box's match.
        weight = np.abs(per_tile[a].scores[rows] * per_tile[b].scores[columns]) ** 0.25
        pairs.append(np.column_stack([starts[a] + rows, starts[b] + columns])[likely])
        ranks.append((iou * weight * np.where(same_class, 1, 0.5))[likely])
    return np.concatenate(pairs)[np.argsort(-np.concatenate(ranks), kind="stable")].tolist()


def _overlapping_tiles(
    bounds: np.ndarray, among: np.ndarray
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Each two of the tiles that overlap, and the ``[1, 5]`` box of what they share."""
    for place, a in enumerate(among):
        later = among[place + 1 :]
        low = np.maximum(bounds[a, :2], bounds[later, :2])
        high = np.minimum(bounds[a, 2:], bounds[later, 2:])
        for k in np.flatnonzero((high > low).all(axis=1)):
            shared = [*(low[k] + high[k]) / 2, *(high[k] - low[k]), 0]
            yield a, later[k], np.array([shared], np.float32)


def _iou_within(
    shared: np.ndarray, first: np.ndarray, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The indices of the boxes that meet, and the IoU of their parts that lie in ``shared``."""
    area1, area2 = _intersection(first, shared)[:, 0], _intersection(second, shared)[:, 0]
    rows, columns = np.flatnonzero(area1), np.flatnonzero(area2)
    common = _intersection(first[rows], second[columns])
    i, j = common.nonzero()
    a, b = area1[rows[i]], area2[columns[j]]
    # Each box lies in its own tile, so two can hardly meet outside the tiles' overlap.
    both = np.minimum(common[i, j], np.minimum(a, b))
    return rows[i], columns[j], both / (a + b - both)


def _intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    share = ops.box_iou_rotated(torch.from_numpy(first), torch.from_numpy(second), mode="iof")
    return share.numpy() * (first[:, 2] * first[:, 3])[:, None]


def _link_pairs(pairs: list[list[int]], tile_ids: np.ndarray) -> list[np.ndarray]:
    """Link pairs in their order into groups, each of which has at most one box from a tile."""
    groups: dict[int, dict[int, int]] = {}
    for pair in pairs:
        first, second = (groups.get(index) or {int(tile_ids[index]): index} for index in pair)
        if first.keys().isdisjoint(second):
            first.update(second)
            groups.update(dict.fromkeys(first.values(), first))
    distinct = {id(group): group for group in groups.values()}
    return [np.array(list(group.values())) for group in distinct.values()]


def _needed_fragments(extents: np.ndarray, bounds: np.ndarray) -> list[int]:
    """Pick the fragments that no earlier fragment's tile shows in full. The rest add only noise."""
    needed = [0]
    for index in range(1, len(extents)):
        if _seam_distance(extents[index], bounds[needed]).max() < 0:
            needed.append(index)
    return needed


def _enclosing_box(points: np.ndarray, horizontal: bool) -> np.ndarray:
    low, high = points.min(axis=0), points.max(axis=0)
    if horizontal:
        return np.array([*(low + high) / 2, *(high - low), 0])
    centre, sides, degrees = cv2.minAreaRect(points - low)
    return np.array([*(low + centre), *sides, math.radians(degrees)])

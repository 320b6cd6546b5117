"""Joining the detections of overlapping tiles, so that an object on a seam is found once.

NMS cannot do this. The fragment that a tile's edge leaves of an object has a low IoU with the
whole, and a threshold low enough to catch it removes close neighbours too. So two tiles' boxes are
compared only on the ground that both tiles show, and paired one to one. Boxes of one tile never
compete: the model has already told them apart.
"""

import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import torch

from mmext import ops
from mmext.evaluation.instances import Detections
from mmext.structures import boxes_to_corners

# The least IoU, on shared ground, of two views of one object. A box of ten pixels moves by much of
# its size between tiles. Views that differ in class must agree better.
_LEAST_IOU = 0.2
_LEAST_IOU_ACROSS_CLASSES = 0.5


def join_tiles(
    tiles: np.ndarray, per_tile: Sequence[Detections], *, margin: float, upright: bool = False
) -> Detections:
    """Return an image's detections, the best first, from those of its tiles.

    An object gets the box of the tile in which it is farthest from a seam. If no tile shows all of
    it, it gets the least rectangle round its parts.

    Args:
        tiles: ``[T, 4]``, each tile's ``(left, top, right, bottom)`` in the image.
        per_tile: Each tile's detections, in the image's pixels.
        margin: A box this near to a seam may be a fragment. It is dropped if another tile shows
            that place clear of its own seams and has no box to match.
        upright: The boxes are a horizontal detector's, and joined ones must be upright too.
    """
    views = _open_at_borders(tiles)
    boxes = np.concatenate([found.boxes for found in per_tile])
    labels = np.concatenate([found.labels for found in per_tile])
    scores = np.concatenate([found.scores for found in per_tile])
    owners = np.repeat(np.arange(len(per_tile)), [len(found.boxes) for found in per_tile])
    corners = boxes_to_corners(torch.from_numpy(boxes)).numpy()
    extents = np.hstack([corners.min(axis=1), corners.max(axis=1)])
    room = _room(extents, views[owners])
    kept = np.ones(len(boxes), bool)

    for group in _groups(_pairs(views, per_tile), owners):
        extent = np.hstack([extents[group, :2].min(axis=0), extents[group, 2:].max(axis=0)])
        rooms = _room(extent, views[owners[group]])
        best = group[rooms.argmax()]
        if rooms.max() < 0:
            by_area = group[np.argsort(-boxes[group, 2] * boxes[group, 3], kind="stable")]
            parts = by_area[_needed(extents[by_area], views[owners[by_area]])]
            best = parts[scores[parts].argmax()]
            boxes[best] = _box_round(corners[parts].reshape(-1, 2), upright)
        kept[group] = group == best
        extents[best], room[best] = extent, rooms.max()

    for index in np.flatnonzero(kept & (room < margin)):
        kept[index] = _room(extents[index], views).max() < margin
    order = np.flatnonzero(kept)[np.argsort(-scores[kept], kind="stable")]
    return Detections(boxes[order], labels[order], scores[order])


def _open_at_borders(tiles: np.ndarray) -> np.ndarray:
    """Move the sides that lie on the image's border far out, since they are no seams."""
    low, high = tiles[:, :2], tiles[:, 2:]
    far = (high - low).max()
    return np.hstack([low - far * (low == low.min(0)), high + far * (high == high.max(0))])


def _room(extents: np.ndarray, views: np.ndarray) -> np.ndarray:
    """The distance from upright extents to the nearest side of views; negative if they cross it."""
    return ((extents - views) * (1, 1, -1, -1)).min(axis=-1)


def _pairs(views: np.ndarray, per_tile: Sequence[Detections]) -> list[list[int]]:
    """The pairs of detections that may be one object, the likeliest first."""
    starts = np.cumsum([0, *(len(found.boxes) for found in per_tile)])
    pairs, ranks = [np.empty((0, 2), np.int64)], [np.empty(0)]
    for a, b, shared in _neighbours(views, np.flatnonzero(np.diff(starts))):
        rows, columns, iou = _overlaps_within(shared, per_tile[a].boxes, per_tile[b].boxes)
        alike = per_tile[a].labels[rows] == per_tile[b].labels[columns]
        likely = iou >= np.where(alike, _LEAST_IOU, _LEAST_IOU_ACROSS_CLASSES)
        # Scores have a small say, so that a faint second box does not take a strong one's partner.
        weight = np.abs(per_tile[a].scores[rows] * per_tile[b].scores[columns]) ** 0.25
        pairs.append(np.column_stack([starts[a] + rows, starts[b] + columns])[likely])
        ranks.append((iou * weight * np.where(alike, 1, 0.5))[likely])
    return np.concatenate(pairs)[np.argsort(-np.concatenate(ranks), kind="stable")].tolist()


def _neighbours(views: np.ndarray, among: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Each two of the tiles that overlap, and the ``[1, 5]`` box of what they share."""
    for place, a in enumerate(among):
        later = among[place + 1 :]
        low = np.maximum(views[a, :2], views[later, :2])
        high = np.minimum(views[a, 2:], views[later, 2:])
        for k in np.flatnonzero((high > low).all(axis=1)):
            shared = [*(low[k] + high[k]) / 2, *(high[k] - low[k]), 0]
            yield a, later[k], np.array([shared], np.float32)


def _overlaps_within(
    shared: np.ndarray, first: np.ndarray, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The indices of the boxes that meet, and the IoU of their parts that lie in ``shared``."""
    seen_first, seen_second = _common_area(first, shared)[:, 0], _common_area(second, shared)[:, 0]
    rows, columns = np.flatnonzero(seen_first), np.flatnonzero(seen_second)
    common = _common_area(first[rows], second[columns])
    i, j = common.nonzero()
    a, b = seen_first[rows[i]], seen_second[columns[j]]
    # Each box lies in its own tile, so two can hardly meet outside the shared ground.
    both = np.minimum(common[i, j], np.minimum(a, b))
    return rows[i], columns[j], both / (a + b - both)


def _common_area(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    share = ops.box_iou_rotated(torch.from_numpy(first), torch.from_numpy(second), mode="iof")
    return share.numpy() * (first[:, 2] * first[:, 3])[:, None]


def _groups(pairs: list[list[int]], owners: np.ndarray) -> list[np.ndarray]:
    """Link pairs in their order into groups, each of which has at most one box from a tile."""
    groups: dict[int, dict[int, int]] = {}
    for pair in pairs:
        first, second = (groups.get(index) or {int(owners[index]): index} for index in pair)
        if first.keys().isdisjoint(second):
            first.update(second)
            groups.update(dict.fromkeys(first.values(), first))
    return [
        np.array(list(group.values())) for group in {id(g): g for g in groups.values()}.values()
    ]


def _needed(extents: np.ndarray, views: np.ndarray) -> list[int]:
    """The parts that no earlier part's tile shows in full. The others would only blur the box."""
    needed = [0]
    for index in range(1, len(extents)):
        if _room(extents[index], views[needed]).max() < 0:
            needed.append(index)
    return needed


def _box_round(points: np.ndarray, upright: bool) -> np.ndarray:
    low, high = points.min(axis=0), points.max(axis=0)
    if upright:
        return np.array([*(low + high) / 2, *(high - low), 0])
    centre, sides, degrees = cv2.minAreaRect(points - low)
    return np.array([*(low + centre), *sides, math.radians(degrees)])

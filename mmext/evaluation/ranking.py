"""A data set's detections, matched to objects and sorted by class and score."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmext.utils import UserError

from .instances import Detections, GroundTruth
from .matching import best_matches


@dataclass(frozen=True)
class Ranking:
    """All detections by class and falling score, and all objects in the order of the images.

    Attributes:
        order: Each ranked detection's place among the detections of all images.
        classes: Each class's slice of the ranked detections.
        overlaps: Each ranked detection's greatest IoU with an object of its image and class.
        targets: That object. At an IoU of 0 it means nothing.
        object_labels: Each object's class.
        ignored: Whether each object is ignored.
    """

    order: np.ndarray
    classes: list[slice]
    overlaps: np.ndarray
    targets: np.ndarray
    object_labels: np.ndarray
    ignored: np.ndarray

    def hits(self, iou_thr: float) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the ranked detections: the true positives, and all but the ignored."""
        matched = np.flatnonzero(self.overlaps >= iou_thr)
        counted = np.ones(len(self.order), bool)
        counted[matched] = ~self.ignored[self.targets[matched]]
        hit = np.zeros(len(self.order), bool)
        # The first occurrence of an object is its best-scoring detection.
        hit[matched[np.unique(self.targets[matched], return_index=True)[1]]] = True
        return hit & counted, counted


def rank_detections(images: Sequence[tuple[Detections, GroundTruth]], num_classes: int) -> Ranking:
    """Match and rank the detections. Equal scores keep the order given, and NaN ranks last."""
    if not images:
        raise UserError("There are no images to score. Check the data set of the evaluation.")
    overlaps, targets = best_matches(images)
    labels = np.concatenate([found.labels for found, _ in images])
    order = _order(np.concatenate([found.scores for found, _ in images]), labels)
    bounds = np.searchsorted(labels[order], np.arange(num_classes + 1))
    return Ranking(
        order,
        [slice(bounds[label], bounds[label + 1]) for label in range(num_classes)],
        overlaps[order],
        targets[order],
        np.concatenate([truth.labels for _, truth in images]),
        np.concatenate([truth.ignored for _, truth in images]).astype(bool),
    )


def _order(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Sort by label, falling score and index. ``np.lexsort`` would take several times as long."""
    order = np.argsort(-scores)
    ranked = scores[order]
    # That sort is fast but not stable. NaNs come last, and count as equal.
    ranks = np.zeros(len(order), np.int64)
    np.cumsum((ranked[1:] != ranked[:-1]) & ~np.isnan(ranked[:-1]), out=ranks[1:])
    order = np.sort(ranks * len(order) + order) % max(len(order), 1)
    small = np.abs(labels).max(initial=0) < 2**15
    return order[np.argsort(labels[order].astype(np.int16 if small else np.int64), kind="stable")]

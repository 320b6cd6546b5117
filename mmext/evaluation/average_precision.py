"""Average precision of rotated boxes, by the rules of PASCAL VOC and the DOTA devkit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmext.utils import UserError

from .instances import Detections, GroundTruth
from .matching import best_matches

EVAL_MODES = ("11points", "area")

# Three of these lie just above their decimal (0.30000000000000004), so a recall of exactly 0.3
# misses that level. The devkit and MMRotate have the same levels, and scores must equal theirs.
_RECALL_LEVELS = np.arange(11) * 0.1


@dataclass(frozen=True)
class ClassScore:
    """One class's result at one IoU threshold.

    Attributes:
        objects: The number of objects that are not ignored.
        detections: The number of detections.
        recall: The curve, by falling score, with a point per detection that is a hit or a false
            alarm.
        precision: The curve's other coordinate.
        ap: The average precision, or NaN if ``objects`` is 0.
    """

    objects: int
    detections: int
    recall: np.ndarray
    precision: np.ndarray
    ap: float


def check_settings(iou_thrs: Sequence[float], eval_mode: str) -> None:
    """Raise a UserError for settings that :func:`score_detections` does not take."""
    if eval_mode not in EVAL_MODES:
        raise UserError(f"eval_mode must be '11points' or 'area', got {eval_mode!r}.")
    valid = all(isinstance(value, int | float) and 0 < value <= 1 for value in iou_thrs)
    if not valid or not iou_thrs or len(set(iou_thrs)) < len(iou_thrs):
        raise UserError(
            f"iou_thrs must be different numbers above 0 and up to 1, such as [0.5, 0.75], got "
            f"{list(iou_thrs)}."
        )


def score_detections(
    images: Sequence[tuple[Detections, GroundTruth]],
    num_classes: int,
    iou_thrs: Sequence[float] = (0.5,),
    eval_mode: str = "11points",
) -> list[list[ClassScore]]:
    """Return the scores of one or more images, indexed ``[threshold][class]``.

    A detection is judged only against the object of its class that it overlaps most. With an IoU
    below the threshold it is a false alarm. Otherwise it counts for nothing if that object is
    ignored, as a hit if it is the object's best-scoring detection, and else as a false alarm.
    Equal scores keep the order given, and NaN ranks last.

    Args:
        images: Each image's detections and objects.
        num_classes: Labels run from 0 to this, exclusive.
        iou_thrs: The least IoU of a match.
        eval_mode: ``'11points'`` (VOC 2007) or ``'area'`` (under the whole curve, VOC 2010).
    """
    check_settings(iou_thrs, eval_mode)
    if not images:
        raise UserError("There are no images to score. Check the data set of the evaluation.")
    overlaps, targets = best_matches(images)
    labels = np.concatenate([found.labels for found, _ in images])
    scores = np.concatenate([found.scores for found, _ in images])
    ignored = np.concatenate([truth.ignored for _, truth in images]).astype(bool)
    object_labels = np.concatenate([truth.labels for _, truth in images])
    objects = np.bincount(object_labels[~ignored], minlength=num_classes)

    order = _ranking(scores, labels)
    overlaps, targets = overlaps[order], targets[order]
    bounds = np.searchsorted(labels[order], np.arange(num_classes + 1))
    parts = [slice(bounds[label], bounds[label + 1]) for label in range(num_classes)]

    results = []
    for threshold in iou_thrs:
        matched = np.flatnonzero(overlaps >= threshold)
        counted = np.ones(len(order), bool)
        counted[matched] = ~ignored[targets[matched]]
        hit = np.zeros(len(order), bool)
        # The first occurrence of an object is its best-scoring detection.
        hit[matched[np.unique(targets[matched], return_index=True)[1]]] = True
        results.append(
            [
                _score_class(hit[part], counted[part], int(objects[label]), eval_mode)
                for label, part in enumerate(parts)
            ]
        )
    return results


def _ranking(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Order by label, falling score and place, as ``lexsort`` does in several times the time."""
    order = np.argsort(-scores)
    ranked = scores[order]
    # That sort is fast but not stable. NaNs come last, and count as equal.
    ranks = np.zeros(len(order), np.int64)
    np.cumsum((ranked[1:] != ranked[:-1]) & ~np.isnan(ranked[:-1]), out=ranks[1:])
    order = np.sort(ranks * len(order) + order) % max(len(order), 1)
    small = np.abs(labels).max(initial=0) < 2**15
    return order[np.argsort(labels[order].astype(np.int16 if small else np.int64), kind="stable")]


def _score_class(hit: np.ndarray, counted: np.ndarray, objects: int, mode: str) -> ClassScore:
    hits = np.cumsum(hit[counted])
    recall = hits / max(objects, 1)
    precision = hits / np.arange(1, len(hits) + 1)
    # The best precision at this recall or beyond; past the curve's end it is 0.
    envelope = np.maximum.accumulate(np.append(precision, 0)[::-1])[::-1]
    if mode == "area":
        ap = np.diff(recall, prepend=0) @ envelope[:-1]
    else:
        ap = envelope[np.searchsorted(recall, _RECALL_LEVELS)].mean()
    return ClassScore(objects, len(hit), recall, precision, float(ap) if objects else np.nan)

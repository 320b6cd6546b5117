"""Where a model goes wrong, in numbers.

Hits (true positives), false alarms (false positives) and misses (false negatives) are those that
the mAP counts.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mmext.utils.arguments import Arguments

from .angle_error import angle_errors, iou_at_equal_angle
from .average_precision import ClassScore, check_settings, score_classes
from .instances import Detections, GroundTruth
from .matching import concatenate_images
from .outcomes import FALSE_ALARMS, MISSES, MatchOutcome, classify_outcomes
from .ranking import Ranking, rank_detections

# By the square root of the area, in pixels. COCO's "small" is cut in two, for aerial images.
SIZES = {"tiny": (0, 16), "small": (16, 32), "medium": (32, 96), "large": (96, math.inf)}
# Round numbers, so that the threshold that is printed is the one that was used.
SCORE_THRESHOLDS = np.arange(1001) / 1000


@dataclass(frozen=True)
class Tradeoff:
    """The numbers of hits and false alarms at each of ``SCORE_THRESHOLDS``."""

    objects: int
    hits: np.ndarray
    false_alarms: np.ndarray

    def best_threshold(self) -> float:
        """Return the highest threshold with the best F1, or 0 if nothing is ever found."""
        f1 = 2 * self.hits / np.maximum(self.objects + self.hits + self.false_alarms, 1)
        return float(SCORE_THRESHOLDS[f1 == f1.max()][-1]) if f1.any() else 0.0


@dataclass(frozen=True)
class AngleErrors:
    """The :func:`angle_errors` of the objects that a detection matches, its angle aside."""

    labels: np.ndarray
    degrees: np.ndarray
    near_square: np.ndarray


@dataclass(frozen=True)
class ErrorAnalysis:
    """The result of :func:`analyse_errors`.

    Attributes:
        iou_thr: The least IoU of a match.
        score_thr: The least score of a detection that counts, for all but APs and trade-offs.
        scores: Each class's curve and AP.
        by_size: The same for each of ``SIZES``.
        tradeoff: Hits against false alarms, of all classes together.
        class_tradeoffs: The same for each class.
        detections: The number of detections, indexed ``[class, outcome]``.
        objects: The number of objects, indexed in the same way.
        confusions: The number of detections of a wrong class, by the true and the given class.
        angles: The errors of angle.
        outcomes: For each image, its detections' outcomes and its objects'.
        confusion_matrix: Counts indexed ``[true class, detected class]``, in which each object and
            each detection is once. A last column has the other misses, and a last row the other
            false alarms.
    """

    iou_thr: float
    score_thr: float
    scores: list[ClassScore]
    by_size: dict[str, list[ClassScore]]
    tradeoff: Tradeoff
    class_tradeoffs: list[Tradeoff]
    detections: np.ndarray
    objects: np.ndarray
    confusions: Counter[tuple[int, int]]
    angles: AngleErrors
    outcomes: list[tuple[np.ndarray, np.ndarray]]
    confusion_matrix: np.ndarray = field(default_factory=lambda: np.zeros((1, 1), np.int64))

    def worst_images(self, count: int) -> list[tuple[int, int, int]]:
        """Find the images with the most misses and false alarms together.

        Args:
            count: The most images to return.

        Returns:
            Each image's index, misses and false alarms, the worst first. Images with neither are
            left out.
        """
        rows = [
            (index, int(np.isin(objects, MISSES).sum()), int(np.isin(found, FALSE_ALARMS).sum()))
            for index, (found, objects) in enumerate(self.outcomes)
        ]
        return sorted((row for row in rows if any(row[1:])), key=lambda row: -sum(row[1:]))[:count]


def check_score_threshold(score_thr: float | None) -> None:
    """Raise a UserError unless this is None or a score."""
    if score_thr is not None:
        Arguments().fraction("The score threshold for errors", score_thr)


def analyse_errors(
    images: Sequence[tuple[Detections, GroundTruth]],
    num_classes: int,
    iou_thr: float = 0.5,
    eval_mode: str = "11points",
    score_thr: float | None = None,
) -> ErrorAnalysis:
    """Sort the mistakes of one or more images by kind, angle and size.

    Args:
        images: Each image's detections and objects.
        num_classes: Labels run from 0 to this, exclusive.
        iou_thr: The least IoU of a match.
        eval_mode: As for :func:`score_detections`.
        score_thr: The least score of a detection that counts. None takes that with the best F1.

    Returns:
        The counts of hits, misses and false alarms by cause, the errors of angle, and the APs by
        size.

    Example:
        >>> boxes, labels = np.array([[50, 30, 40, 10, 0.0], [50, 90, 40, 10, 0]]), np.array([0, 0])
        >>> truth = GroundTruth(boxes, labels, ignored=np.array([False, False]))
        >>> found = Detections(boxes[:1], labels[:1], scores=np.array([0.9]))
        >>> analyse_errors([(found, truth)], num_classes=1).worst_images(1)
        [(0, 1, 0)]
    """
    check_settings([iou_thr], eval_mode)
    check_score_threshold(score_thr)
    ranking = rank_detections(images, num_classes)
    boxes, labels, _ = (
        part[ranking.order] for part in concatenate_images([found for found, _ in images])
    )
    scores = np.concatenate([found.scores for found, _ in images], dtype=np.float32)[ranking.order]
    object_boxes = concatenate_images([truth for _, truth in images])[0]
    hit, counted = ranking.hits(iou_thr)
    class_scores = score_classes(ranking, hit, counted, ~ranking.ignored, eval_mode)

    tradeoffs = [
        Tradeoff(
            score.objects,
            *(_count_at_thresholds(scores[part][x[part]]) for x in (hit, counted & ~hit)),
        )
        for score, part in zip(class_scores, ranking.classes, strict=True)
    ]
    tradeoff = Tradeoff(
        sum(one.objects for one in tradeoffs),
        np.sum([one.hits for one in tradeoffs], axis=0),
        np.sum([one.false_alarms for one in tradeoffs], axis=0),
    )
    score_thr = tradeoff.best_threshold() if score_thr is None else score_thr
    detections, objects, nearest = classify_outcomes(
        images, ranking, iou_thr, scores >= np.float32(score_thr)
    )

    confused = detections == MatchOutcome.WRONG_CLASS
    true_labels = ranking.object_labels[nearest[confused]]
    # An object that is missed for a wrong class goes with the surest such detection on it.
    claims = np.flatnonzero(confused)[objects[nearest[confused]] == MatchOutcome.WRONG_CLASS]
    claims = claims[np.argsort(-scores[claims], kind="stable")]
    claimed, firsts = np.unique(nearest[claims], return_index=True)
    counts = (
        _count_outcomes(labels, detections, num_classes),
        _count_outcomes(ranking.object_labels, objects, num_classes),
    )
    matrix = _confusion_matrix(*counts, ranking.object_labels[claimed], labels[claims[firsts]])
    unranked = np.empty_like(detections)
    unranked[ranking.order] = detections
    ends = np.cumsum([(len(found.labels), len(truth.labels)) for found, truth in images], axis=0)
    by_image = np.split(unranked, ends[:-1, 0]), np.split(objects, ends[:-1, 1])
    return ErrorAnalysis(
        iou_thr=iou_thr,
        score_thr=score_thr,
        scores=class_scores,
        by_size=_by_size(ranking, boxes, object_boxes, iou_thr, eval_mode),
        tradeoff=tradeoff,
        class_tradeoffs=tradeoffs,
        detections=counts[0],
        objects=counts[1],
        confusions=Counter(zip(true_labels.tolist(), labels[confused].tolist(), strict=True)),
        angles=_angles(ranking, boxes, object_boxes, detections, iou_thr),
        outcomes=list(zip(*by_image, strict=True)),
        confusion_matrix=matrix,
    )


def _count_at_thresholds(scores: np.ndarray) -> np.ndarray:
    """Count the scores that are at least each of ``SCORE_THRESHOLDS``."""
    rising = np.sort(scores[~np.isnan(scores)])
    return len(rising) - np.searchsorted(rising, SCORE_THRESHOLDS.astype(np.float32))


def _count_outcomes(labels: np.ndarray, outcomes: np.ndarray, num_classes: int) -> np.ndarray:
    cells = np.bincount(
        labels * len(MatchOutcome) + outcomes, minlength=num_classes * len(MatchOutcome)
    )
    return cells.reshape(-1, len(MatchOutcome))


def _confusion_matrix(
    detections: np.ndarray, objects: np.ndarray, true: np.ndarray, given: np.ndarray
) -> np.ndarray:
    """From the counts by class and outcome, and the labels of the pairs of a wrong class."""
    wrong = np.zeros((len(objects),) * 2, np.int64)
    np.add.at(wrong, (true, given), 1)
    matrix = np.pad(wrong + np.diag(objects[:, MatchOutcome.HIT]), (0, 1))
    matrix[:-1, -1] = objects[:, MISSES].sum(axis=1) - wrong.sum(axis=1)
    matrix[-1, :-1] = detections[:, FALSE_ALARMS].sum(axis=1) - wrong.sum(axis=0)
    return matrix


def _by_size(
    ranking: Ranking, boxes: np.ndarray, objects: np.ndarray, iou_thr: float, eval_mode: str
) -> dict[str, list[ClassScore]]:
    """Score each size. A detection has the size of the object that it matches, or else its own."""
    hit, counted = ranking.hits(iou_thr)
    sizes, object_sizes = _size_indices(boxes), _size_indices(objects)
    matched = ranking.overlaps >= iou_thr
    sizes[matched] = object_sizes[ranking.targets[matched]]
    return {
        name: score_classes(
            ranking, hit, counted & (sizes == i), ~ranking.ignored & (object_sizes == i), eval_mode
        )
        for i, name in enumerate(SIZES)
    }


def _size_indices(boxes: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        areas = boxes[:, 2].astype(np.float64) * boxes[:, 3]
    # Sides that come from corners are off by a rounding, and 32 x 32 is a common box.
    limits = [low * low * (1 - 1e-6) for low, _ in SIZES.values()]
    return np.searchsorted(limits[1:], areas, side="right")


def _angles(
    ranking: Ranking, boxes: np.ndarray, objects: np.ndarray, outcomes: np.ndarray, iou_thr: float
) -> AngleErrors:
    """Compare each object with its hit, or else its best false alarm that is off only in angle.

    Hits alone would hide the large errors, since a long box that is far off in angle is no hit.
    """
    alarms = np.flatnonzero(np.isin(outcomes, FALSE_ALARMS) & (ranking.overlaps > 0))
    alarms = alarms[~ranking.ignored[ranking.targets[alarms]]]
    alarms = alarms[iou_at_equal_angle(boxes[alarms], objects[ranking.targets[alarms]]) >= iou_thr]
    candidates = np.concatenate([np.flatnonzero(outcomes == MatchOutcome.HIT), alarms])
    targets, firsts = np.unique(ranking.targets[candidates], return_index=True)
    errors = angle_errors(boxes[candidates[firsts]], objects[targets])
    return AngleErrors(ranking.object_labels[targets], *errors)

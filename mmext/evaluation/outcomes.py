"""Why a detection is a false alarm, and why an object was missed."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np

from .instances import Detections, GroundTruth
from .matching import best_matches
from .ranking import Ranking

# A detection that overlaps no object by this IoU lies on the background.
BACKGROUND_IOU = 0.1


class MatchOutcome(IntEnum):
    """Whether a detection or an object is a hit, and if it is not, why."""

    HIT = 0
    IGNORED = 1
    WRONG_CLASS = 2
    POOR_BOX = 3
    DUPLICATE = 4
    BACKGROUND = 5
    LOW_SCORE = 6
    UNSEEN = 7
    NEAR_MISS = 8

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")


FALSE_ALARMS = (
    MatchOutcome.WRONG_CLASS,
    MatchOutcome.POOR_BOX,
    MatchOutcome.DUPLICATE,
    MatchOutcome.BACKGROUND,
)
MISSES = (
    MatchOutcome.WRONG_CLASS,
    MatchOutcome.POOR_BOX,
    MatchOutcome.LOW_SCORE,
    MatchOutcome.NEAR_MISS,
    MatchOutcome.UNSEEN,
)


def classify_outcomes(
    images: Sequence[tuple[Detections, GroundTruth]],
    ranking: Ranking,
    iou_thr: float,
    kept: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each ranked detection's outcome, each object's, and each detection's nearest object.

    ``kept`` marks the ranked detections whose score is high enough; the others are ``LOW_SCORE``.
    The nearest object may be of any class, and means something only for a wrong class or poor box.
    """
    hit, counted = ranking.hits(iou_thr)
    # Match again as if there were one class only.
    one_class = [(_without_labels(found), _without_labels(truth)) for found, truth in images]
    overlaps, nearest = (values[ranking.order] for values in best_matches(one_class))
    # The first condition that holds decides.
    reasons = {
        MatchOutcome.LOW_SCORE: ~kept,
        MatchOutcome.IGNORED: ~counted,
        MatchOutcome.HIT: hit,
        MatchOutcome.DUPLICATE: ranking.overlaps >= iou_thr,
        MatchOutcome.WRONG_CLASS: overlaps >= iou_thr,
        MatchOutcome.POOR_BOX: overlaps >= BACKGROUND_IOU,
    }
    detections = np.select(list(reasons.values()), list(reasons), MatchOutcome.BACKGROUND)

    # From the objects' side, since a detection near one may lie nearer still to its neighbour.
    closest, _ = best_matches([(truth, found) for found, truth in one_class])
    # Later assignments override earlier ones.
    objects = np.where(closest >= BACKGROUND_IOU, MatchOutcome.NEAR_MISS, MatchOutcome.UNSEEN)
    objects[ranking.targets[hit]] = MatchOutcome.LOW_SCORE
    for kind in MatchOutcome.POOR_BOX, MatchOutcome.WRONG_CLASS:
        objects[nearest[detections == kind]] = kind
    objects[ranking.targets[hit & kept]] = MatchOutcome.HIT
    objects[ranking.ignored] = MatchOutcome.IGNORED
    return detections, objects, nearest


def _without_labels(instances: Any) -> Any:
    return replace(instances, labels=np.zeros_like(instances.labels))

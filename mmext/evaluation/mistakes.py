"""Why a detection is a false alarm, and why an object was missed."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum

import numpy as np

from .instances import Detections, GroundTruth
from .matching import best_matches
from .ranking import Ranking

# A detection that overlaps no object by this IoU lies on the background.
BACKGROUND_IOU = 0.1


class Outcome(IntEnum):
    """What became of a detection or an object."""

    HIT = 0
    IGNORED = 1
    WRONG_CLASS = 2
    POOR_BOX = 3
    DUPLICATE = 4
    BACKGROUND = 5
    LOW_SCORE = 6
    UNSEEN = 7

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")


FALSE_ALARMS = (Outcome.WRONG_CLASS, Outcome.POOR_BOX, Outcome.DUPLICATE, Outcome.BACKGROUND)
MISSES = (Outcome.WRONG_CLASS, Outcome.POOR_BOX, Outcome.LOW_SCORE, Outcome.UNSEEN)


def judge(
    images: Sequence[tuple[Detections, GroundTruth]],
    ranking: Ranking,
    iou_thr: float,
    kept: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each ranked detection's outcome, each object's, and each detection's nearest object.

    ``kept`` marks the ranked detections whose score is high enough; the others are ``LOW_SCORE``.
    The nearest object may be of any class, and means something only for a wrong class or poor box.
    """
    hit, counted = ranking.verdicts(iou_thr)
    one_class = [
        (replace(found, labels=found.labels * 0), replace(truth, labels=truth.labels * 0))
        for found, truth in images
    ]
    overlaps, nearest = (values[ranking.order] for values in best_matches(one_class))
    # The first that applies.
    reasons = {
        Outcome.LOW_SCORE: ~kept,
        Outcome.IGNORED: ~counted,
        Outcome.HIT: hit,
        Outcome.DUPLICATE: ranking.overlaps >= iou_thr,
        Outcome.WRONG_CLASS: overlaps >= iou_thr,
        Outcome.POOR_BOX: overlaps >= BACKGROUND_IOU,
    }
    detections = np.select(list(reasons.values()), list(reasons), Outcome.BACKGROUND)

    # The last that applies.
    objects = np.full(len(ranking.ignored), Outcome.UNSEEN)
    objects[ranking.targets[hit]] = Outcome.LOW_SCORE
    for kind in Outcome.POOR_BOX, Outcome.WRONG_CLASS:
        objects[nearest[detections == kind]] = kind
    objects[ranking.targets[hit & kept]] = Outcome.HIT
    objects[ranking.ignored] = Outcome.IGNORED
    return detections, objects, nearest

"""Average precision of rotated boxes, by the rules of PASCAL VOC and the DOTA devkit."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mmext.utils.arguments import Arguments

from .instances import Detections, GroundTruth
from .ranking import Ranking, rank_detections

# Three of these lie just above their decimal (0.30000000000000004), so a recall of exactly 0.3
# misses that level. The devkit and MMRotate have the same levels, and scores must equal theirs.
_RECALL_LEVELS = np.arange(11) * 0.1


@dataclass(frozen=True)
class ClassScore:
    """One class's result at one IoU threshold.

    Attributes:
        objects: The number of objects that are not ignored.
        detections: The number of detections.
        recall: ``[K]``, after each of the K true or false positives, by falling score.
        precision: ``[K]``, at the same points.
        ap: The average precision, or NaN if ``objects`` is 0.
    """

    objects: int
    detections: int
    recall: np.ndarray
    precision: np.ndarray
    ap: float


def iou_thresholds(setting: float | str | Iterable[float]) -> list[float]:
    """List one threshold, several, or those of a range in steps of 0.05, as ``'0.5:0.95'``."""
    if not isinstance(setting, str):
        return list(setting) if isinstance(setting, Iterable) else [setting]
    if match := re.fullmatch(r"([01]?\.\d\d?) ?: ?([01]?\.\d\d?)", setting):
        low, high = (round(100 * float(end)) for end in match.groups())
        if low <= high and (high - low) % 5 == 0:
            return [percent / 100 for percent in range(low, high + 1, 5)]
    expected = "a number, a list of numbers, or a rising range in steps of 0.05 such as '0.5:0.95'"
    raise Arguments().error("iou_thrs", expected, setting)


def check_settings(iou_thrs: Sequence[float], eval_mode: str) -> None:
    """Raise a UserError for settings that :func:`score_detections` does not take."""
    Arguments().choice("eval_mode", eval_mode, "11points", "area")
    valid = all(isinstance(value, int | float) and 0 < value <= 1 for value in iou_thrs)
    if not valid or not iou_thrs or len(set(iou_thrs)) < len(iou_thrs):
        expected = "different numbers above 0 and up to 1, such as [0.5, 0.75]"
        raise Arguments().error("iou_thrs", expected, list(iou_thrs))


def score_detections(
    images: Sequence[tuple[Detections, GroundTruth]],
    num_classes: int,
    iou_thrs: Sequence[float] | str = (0.5,),
    eval_mode: str = "11points",
) -> list[list[ClassScore]]:
    """Compute each class's precision, recall and average precision over one or more images.

    A detection is judged only against the object of its class that it overlaps most. With an IoU
    below the threshold it is a false alarm. Otherwise it counts for nothing if that object is
    ignored, as a hit if it is the object's best-scoring detection, and else as a false alarm.
    Equal scores keep the order given, and NaN ranks last.

    Args:
        images: Each image's detections and objects.
        num_classes: Labels run from 0 to this, exclusive.
        iou_thrs: The least IoUs of a match, or a range such as ``'0.5:0.95'``.
        eval_mode: ``'11points'`` (VOC 2007) or ``'area'`` (under the whole curve, VOC 2010).

    Returns:
        The scores, indexed ``[threshold][class]``.

    Example:
        >>> boxes, labels = np.array([[50, 30, 40, 10, 0.0], [50, 90, 40, 10, 0]]), np.array([0, 0])
        >>> truth = GroundTruth(boxes, labels, ignored=np.array([False, False]))
        >>> found = Detections(boxes[:1], labels[:1], scores=np.array([0.9]))
        >>> score_detections([(found, truth)], num_classes=1, eval_mode="area")[0][0].ap
        0.5
    """
    iou_thrs = iou_thresholds(iou_thrs)
    check_settings(iou_thrs, eval_mode)
    ranking = rank_detections(images, num_classes)
    return [
        score_classes(ranking, *ranking.hits(threshold), ~ranking.ignored, eval_mode)
        for threshold in iou_thrs
    ]


def score_classes(
    ranking: Ranking, hit: np.ndarray, counted: np.ndarray, wanted: np.ndarray, eval_mode: str
) -> list[ClassScore]:
    """Score each class's ``counted`` detections against its ``wanted`` objects."""
    objects = np.bincount(ranking.object_labels[wanted], minlength=len(ranking.classes))
    return [
        _score_class(hit[part], counted[part], int(objects[label]), eval_mode)
        for label, part in enumerate(ranking.classes)
    ]


def mean_ap(scores: Sequence[ClassScore]) -> float:
    """Return the mean over the classes that have objects, or 0 if none has."""
    return float(np.mean([score.ap for score in scores if score.objects] or [0]))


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

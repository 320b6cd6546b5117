"""The report's statistics as plain data: the content of ``errors.json``, and its summary."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..analysis import SIZES, ErrorAnalysis
from ..average_precision import ClassScore, mean_ap
from ..outcomes import FALSE_ALARMS, MISSES, MatchOutcome

VERSION = 1
LARGE_ERROR = 15  # Degrees.


def collect_stats(analysis: ErrorAnalysis, classes: Sequence[str], rotated: bool) -> dict[str, Any]:
    """Gather the statistics of all classes together and of each. What does not exist is None."""
    return {
        "version": VERSION,
        "iou_thr": analysis.iou_thr,
        "score_thr": analysis.score_thr,
        "images": len(analysis.outcomes),
        "all": _class_stats(analysis, range(len(classes)), rotated),
        "classes": [
            {"name": name, **_class_stats(analysis, [label], rotated)}
            for label, name in enumerate(classes)
        ],
        "confusions": [
            {"object": classes[true], "detected_as": classes[given], "count": count}
            for (true, given), count in analysis.confusions.most_common()
        ],
        "confusion_matrix": analysis.confusion_matrix.tolist(),
    }


def _class_stats(analysis: ErrorAnalysis, labels: Sequence[int], rotated: bool) -> dict[str, Any]:
    detections, objects = (
        table[list(labels)].sum(axis=0).tolist()
        for table in (analysis.detections, analysis.objects)
    )
    tradeoff = analysis.class_tradeoffs[labels[0]] if len(labels) == 1 else analysis.tradeoff
    angles = analysis.angles
    own = np.isin(angles.labels, labels)
    by_shape = {
        "oblong": _angle_stats(angles.degrees[own & ~angles.near_square]),
        "near_square": _angle_stats(angles.degrees[own & angles.near_square]),
    }
    return {
        **_accuracy([analysis.scores[label] for label in labels]),
        "hits": objects[MatchOutcome.HIT],
        "misses": {kind.words: objects[kind] for kind in MISSES},
        "false_alarms": {kind.words: detections[kind] for kind in FALSE_ALARMS},
        "best_score_thr": tradeoff.best_threshold() if tradeoff.hits.any() else None,
        "angle_error": by_shape if rotated else None,
        "by_size": {
            size: _accuracy([scores[label] for label in labels])
            for size, scores in analysis.by_size.items()
        },
    }


def _accuracy(scores: Sequence[ClassScore]) -> dict[str, Any]:
    objects = sum(score.objects for score in scores)
    return {"objects": objects, "ap": mean_ap(scores) if objects else None}


def _angle_stats(degrees: np.ndarray) -> dict[str, Any]:
    median, p90 = np.percentile(degrees, [50, 90]).tolist() if len(degrees) else (None, None)
    large = int((degrees > LARGE_ERROR).sum())
    return {"objects": len(degrees), "median": median, "p90": p90, f"over_{LARGE_ERROR}": large}


def size_range(size: str) -> str:
    low, high = SIZES[size]
    if high == math.inf:
        return f"from {low} px"
    return f"{low}-{high} px" if low else f"under {high} px"


def summary(stats: Mapping[str, Any]) -> str:
    """Summarise the statistics in a few lines, for the log."""
    total = stats["all"]
    lines = [
        f"At IoU {stats['iou_thr']:g} and a score of {stats['score_thr']:g} or more, "
        f"{total['hits']} of {total['objects']} objects are found."
    ]
    for title, kinds in ("Misses", total["misses"]), ("False alarms", total["false_alarms"]):
        parts = ", ".join(f"{kind} {count}" for kind, count in kinds.items())
        lines.append(f"  {title}: {sum(kinds.values())} ({parts})")
    angles = [
        f"{one['median']:.1f} degrees on {one['objects']} {shape.replace('_', '-')} boxes"
        for shape, one in (total["angle_error"] or {}).items()
        if one["objects"]
    ]
    sizes = [
        f"{one['ap']:.3f} {size_range(size)}"
        for size, one in total["by_size"].items()
        if one["objects"]
    ]
    for title, found in ("Median angle error", angles), ("mAP by size", sizes):
        if found:
            lines.append(f"  {title}: {', '.join(found)}")
    return "\n".join(lines)

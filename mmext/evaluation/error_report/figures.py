"""The report's figures as plain data: the content of ``errors.json``, and its summary."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import ClassScore, ErrorAnalysis
from ..analysis import SIZES
from ..average_precision import mean_ap
from ..mistakes import FALSE_ALARMS, MISSES, Outcome

VERSION = 1
FAR_OFF = 15  # Degrees.


def figures_of(analysis: ErrorAnalysis, classes: Sequence[str], rotated: bool) -> dict[str, Any]:
    """Gather the figures of all classes together and of each. What does not exist is None."""
    return {
        "version": VERSION,
        "iou_thr": analysis.iou_thr,
        "score_thr": analysis.score_thr,
        "images": len(analysis.outcomes),
        "all": _of_classes(analysis, range(len(classes)), rotated),
        "classes": [
            {"name": name, **_of_classes(analysis, [label], rotated)}
            for label, name in enumerate(classes)
        ],
        "confusions": [
            {"object": classes[true], "detected_as": classes[given], "count": count}
            for (true, given), count in analysis.confusions.most_common()
        ],
    }


def _of_classes(analysis: ErrorAnalysis, labels: Sequence[int], rotated: bool) -> dict[str, Any]:
    detections, objects = (
        table[list(labels)].sum(axis=0).tolist()
        for table in (analysis.detections, analysis.objects)
    )
    tradeoff = analysis.class_tradeoffs[labels[0]] if len(labels) == 1 else analysis.tradeoff
    angles = analysis.angles
    own = np.isin(angles.labels, labels)
    by_shape = {
        "oblong": _spread(angles.degrees[own & ~angles.near_square]),
        "near_square": _spread(angles.degrees[own & angles.near_square]),
    }
    return {
        **_accuracy([analysis.scores[label] for label in labels]),
        "hits": objects[Outcome.HIT],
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


def _spread(degrees: np.ndarray) -> dict[str, Any]:
    median, p90 = np.percentile(degrees, [50, 90]).tolist() if len(degrees) else (None, None)
    far_off = int((degrees > FAR_OFF).sum())
    return {"objects": len(degrees), "median": median, "p90": p90, f"over_{FAR_OFF}": far_off}


def size_range(size: str) -> str:
    low, high = SIZES[size]
    return (
        f"under {high} px"
        if not low
        else f"from {low} px"
        if high == math.inf
        else f"{low}-{high} px"
    )


def summary(figures: Mapping[str, Any]) -> str:
    """Say the main figures in a few lines, for the log."""
    whole = figures["all"]
    lines = [
        f"At IoU {figures['iou_thr']:g} and a score of {figures['score_thr']:g} or more, "
        f"{whole['hits']} of {whole['objects']} objects are found."
    ]
    for title, kinds in ("Misses", whole["misses"]), ("False alarms", whole["false_alarms"]):
        parts = ", ".join(f"{kind} {count}" for kind, count in kinds.items())
        lines.append(f"  {title}: {sum(kinds.values())} ({parts})")
    angles = [
        f"{one['median']:.1f} degrees on {one['objects']} {shape.replace('_', '-')} boxes"
        for shape, one in (whole["angle_error"] or {}).items()
        if one["objects"]
    ]
    sizes = [
        f"{one['ap']:.3f} {size_range(size)}"
        for size, one in whole["by_size"].items()
        if one["objects"]
    ]
    for title, found in ("Median angle error", angles), ("mAP by size", sizes):
        if found:
            lines.append(f"  {title}: {', '.join(found)}")
    return "\n".join(lines)

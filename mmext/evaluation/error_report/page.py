"""Rendering ``errors.html``."""

import base64
from collections.abc import Mapping

from mmext.visualization.html.document import render_document

from ..analysis import ErrorAnalysis
from ..angle_error import NEAR_SQUARE
from ..outcomes import BACKGROUND_IOU
from . import charts, tables

MAX_CURVES = 40


def render(
    title: str,
    analysis: ErrorAnalysis,
    stats: tables.Stats,
    pictures: Mapping[str, bytes],
    *,
    chosen: bool,
) -> str:
    """Return the HTML. ``chosen`` says that the score threshold is that of the best F1."""
    total = stats["all"]
    misses, alarms = (sum(total[key].values()) for key in ("misses", "false_alarms"))
    present = [
        pair for pair in zip(stats["classes"], analysis.scores, strict=True) if pair[1].objects
    ]
    present.sort(key=lambda pair: pair[1].ap)
    curves = [
        (one, charts.precision_recall(score, one["hits"], sum(one["false_alarms"].values())))
        for one, score in present[:MAX_CURVES]
    ]
    angles = None
    if total["angle_error"] and len(analysis.angles.degrees):
        angles = {"table": tables.angles(stats), "chart": charts.angle_histogram(analysis.angles)}
    return render_document(
        __package__,
        "errors.html",
        title=title,
        stats=stats,
        chosen=chosen,
        misses=misses,
        alarms=alarms,
        mean_ap=tables.decimal(total["ap"]).text,
        curves=curves,
        undrawn=len(present) - len(curves),
        tradeoff=charts.misses_against_false_alarms(analysis.tradeoff, misses, alarms),
        angles=angles,
        angle_legend=[("oblong", charts.BLUE), ("near square", charts.GREY)],
        overview=tables.overview(stats),
        miss_kinds=tables.kinds(stats, "misses"),
        alarm_kinds=tables.kinds(stats, "false_alarms"),
        confusions=tables.confusions(stats),
        matrix=tables.confusion_matrix(stats),
        matrix_classes=tables.MAX_MATRIX_CLASSES,
        sizes=tables.sizes(stats),
        pictures={name: base64.b64encode(data).decode() for name, data in pictures.items()},
        background_iou=BACKGROUND_IOU,
        near_square=NEAR_SQUARE,
    )

"""Putting the page together."""

import base64
from collections.abc import Mapping

from mmext.visualization.html.document import render_document

from .. import ErrorAnalysis
from ..angle_error import NEAR_SQUARE
from ..mistakes import BACKGROUND_IOU
from . import charts, tables

MOST_CURVES = 40


def render(
    title: str,
    analysis: ErrorAnalysis,
    figures: tables.Figures,
    pictures: Mapping[str, bytes],
    *,
    chosen: bool,
) -> str:
    """Return the HTML. ``chosen`` says that the score threshold is that of the best F1."""
    whole = figures["all"]
    misses, alarms = (sum(whole[key].values()) for key in ("misses", "false_alarms"))
    present = [
        pair for pair in zip(figures["classes"], analysis.scores, strict=True) if pair[1].objects
    ]
    present.sort(key=lambda pair: pair[1].ap)
    curves = [
        (one, charts.precision_recall(score, one["hits"], sum(one["false_alarms"].values())))
        for one, score in present[:MOST_CURVES]
    ]
    angles = None
    if whole["angle_error"] and len(analysis.angles.degrees):
        angles = {"table": tables.angles(figures), "chart": charts.angle_histogram(analysis.angles)}
    return render_document(
        __package__,
        "errors.html",
        title=title,
        figures=figures,
        chosen=chosen,
        misses=misses,
        alarms=alarms,
        mean_ap=tables.decimal(whole["ap"]).text,
        curves=curves,
        undrawn=len(present) - len(curves),
        tradeoff=charts.misses_against_false_alarms(analysis.tradeoff, misses, alarms),
        angles=angles,
        angle_legend=[("oblong", charts.BLUE), ("near square", charts.GREY)],
        overview=tables.overview(figures),
        miss_kinds=tables.kinds(figures, "misses"),
        alarm_kinds=tables.kinds(figures, "false_alarms"),
        confusions=tables.confusions(figures),
        sizes=tables.sizes(figures),
        pictures={name: base64.b64encode(data).decode() for name, data in pictures.items()},
        background_iou=BACKGROUND_IOU,
        near_square=NEAR_SQUARE,
    )

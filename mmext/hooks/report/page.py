"""Putting the page together. The template escapes all text but the charts and its own files."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mmext.visualization.html import cells
from mmext.visualization.html.colours import RUNS
from mmext.visualization.html.document import render_document

from ..breakdown import DATA, REST
from . import charts, colours, summary, tables
from .roofline import roofline
from .run import Run
from .timing import STEP

MOST_METRIC_CHARTS = 12
_METRICS = {
    "mAP": "mAP",
    "recall": "Recall",
    "positives_per_object": "Positives per object",
    "objects_without_positives": "Share of objects without positives",
}


def render(runs: Sequence[Run]) -> str:
    """The HTML of one run's report, or of two runs' comparison."""
    palette = colours.operator_colours(runs)
    return render_document(
        __package__,
        "page.html",
        runs=list(zip(_labels(runs), runs, RUNS[-len(runs) :], strict=True)),
        headline=re.split(r"(?<=\.) (?=[A-Z])", summary.headline(runs), maxsplit=1),
        key_figures=summary.key_figures(runs),
        notes=notes_of(runs),
        phases=[_phase(runs, phase, palette) for phase in summary.phases_of(runs)],
        checks=_checks(runs, palette),
        metrics=_metrics(runs),
    )


def notes_of(runs: Sequence[Run]) -> list[str]:
    return [
        f"Run {label}: {note}" if label else note
        for label, run in zip(_labels(runs), runs, strict=True)
        for note in run.notes
    ]


def _labels(runs: Sequence[Run]) -> list[str]:
    return [""] if len(runs) == 1 else ["A", "B"]


def _axis(runs: Sequence[Run]) -> str:
    return "training iteration" if any(run.trained for run in runs) else "batch"


def _phase(runs: Sequence[Run], phase: str, palette: Mapping[str, str]) -> dict[str, Any]:
    present = {
        label: run.timings[phase]
        for label, run in zip(_labels(runs), runs, strict=True)
        if phase in run.timings
    }
    timings = list(present.values())
    slices = tables.slices(timings, palette)
    with_data = all(timing.detail for timing in timings)
    parts = tables.parts_table(slices, "whole iteration" if with_data else "whole step")
    size = charts.beside_table(len(parts.rows))
    if all(len(timing.bins.series(STEP)) < 2 for timing in timings):
        chart, legend = None, []
    elif len(timings) == 1:
        chart = charts.time_by_operator(timings[0], palette, _axis(runs), size)
        legend = [(op, palette[op]) for op in timings[0].operators()]
        legend += [(name, colours.PARTS[name]) for name in ([REST, DATA] if with_data else [REST])]
    else:
        series = [(t.bins.series(STEP), c) for t, c in zip(timings, RUNS, strict=True)]
        chart = charts.curves(series, _axis(runs), size, "ms per step")
        legend = list(zip(("run A", "run B"), RUNS, strict=True))
    return {
        "name": summary.PHASES.get(phase, phase),
        "timings": present,
        "bars": list(zip(present, slices, strict=True)),
        "longest": max(sum(one.ms for one in run) for run in slices),
        "parts": parts,
        "chart": chart,
        "legend": legend,
        "rooflines": [
            (label, svg, [(op, palette[op]) for op in timing.operators()])
            for label, timing in present.items()
            if (svg := roofline(timing.means(lambda place: place), palette))
        ],
        "layers": tables.layers_table(timings, palette),
        "ranks": [
            (label, tables.ranks_table(t)) for label, t in present.items() if len(t.ranks) > 1
        ],
    }


def _checks(runs: Sequence[Run], palette: Mapping[str, str]) -> dict[str, Any] | None:
    drawn = [
        (
            label,
            charts.errors(run.checks.bins, palette, _axis([run])),
            [(op, colour) for op, colour in palette.items() if run.checks.bins.series(op)],
        )
        for label, run in zip(_labels(runs), runs, strict=True)
        if run.checks.count
    ]
    table = tables.checks_table([run.checks for run in runs], palette)
    return {"charts": drawn, "table": table} if drawn else None


def _metrics(runs: Sequence[Run]) -> list[dict[str, Any]]:
    found = {name: None for run in runs for name in run.scores.latest}
    names = [name for name in _METRICS | found if name in found]
    result = []
    for index, name in enumerate(names):
        bins = [run.scores.bins.series(name) for run in runs]
        series = list(zip(bins, RUNS[-len(runs) :], strict=True))
        drawn = index < MOST_METRIC_CHARTS and any(bins)
        result.append(
            {
                "name": _METRICS.get(name, name),
                "latest": [cells.number(run.scores.latest.get(name)).text for run in runs],
                "chart": charts.curves(series, _axis(runs), (3.0, 1.75)) if drawn else None,
            }
        )
    return result

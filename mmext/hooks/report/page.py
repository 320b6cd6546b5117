"""Putting the page together. The template escapes all text but the charts and its own files."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mmext.visualization.html import cells
from mmext.visualization.html.colours import RUNS
from mmext.visualization.html.document import render_document

from ..breakdown import DATA, REST
from . import charts, colours, model_tables, summary, tables
from .bins import Bin
from .checks import Scores
from .differences import differences
from .layers import Tree, tree_of_one, tree_of_two
from .roofline import Roofline, roofline
from .run import Run
from .timing import STEP, Place

MOST_METRIC_CHARTS = 12
_METRICS = {
    "mAP": "mAP",
    "recall": "Recall",
    "positives_per_object": "Positives per object",
    "objects_without_positives": "Share of objects without positives",
}


class Card(NamedTuple):
    """A section of half the page's width. Its tables are by their CSS class."""

    title: str
    hint: str
    tables: Mapping[str, cells.Table]


def render(runs: Sequence[Run], *, going: str = "", parting: Sequence[str] = ()) -> str:
    """The HTML of one run's report, or of two runs' comparison.

    Args:
        runs: One or two.
        going: The iteration that a run is at, if it has not ended.
        parting: The sentences on where two runs part.
    """
    labelled = list(zip(runs, _labels(runs), strict=True))
    first_phase = next(iter(summary.phases_of(runs)), "train")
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
        metrics=_metrics(runs, [run.scores for run in runs]),
        progress=_progress(runs),
        going=going,
        parting=parting,
        differences=_differences(runs),
        settings_known=all(("settings", "train") in run.latest for run in runs),
        advice=runs[0].latest.get(("advice", first_phase)),
        resources=[card for run, label in labelled for card in _resources(run, label, first_phase)],
        groups=[card for run, label in labelled for card in _groups(run, label)],
        updates=[
            (label, model_tables.updates_table(lines))
            for run, label in labelled
            if (lines := run.latest.get(("layer_updates", "train")))
        ],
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
    parts = tables.parts_table(timings, slices)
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
            (label, drawn)
            for label, run in zip(_labels(runs), runs, strict=True)
            if label in present and (drawn := _roofline(run, phase, palette))
        ],
        "tree": _tree(runs, phase),
        "layer_samples": [run.layers[phase].iterations for run in runs if phase in run.layers],
        "layers": tables.layers_table(timings, palette),
        "ranks": [
            (label, tables.ranks_table(t)) for label, t in present.items() if len(t.ranks) > 1
        ],
    }


def _tree(runs: Sequence[Run], phase: str) -> Tree | None:
    if not all(phase in run.layers for run in runs):
        return None
    if len(runs) == 2:
        return tree_of_two([run.layers[phase] for run in runs], RUNS)
    model = runs[0].layers[phase].model()
    return tree_of_one(model, colours.model_part_colours(model))


def _roofline(run: Run, phase: str, palette: Mapping[str, str]) -> Roofline | None:
    """Of all the layers, where those were timed, and else of the operators."""
    if layers := run.layers.get(phase):
        marks = {
            Place(layer, layer.partition(".")[0], direction): work
            for (layer, direction), work in layers.means().items()
        }
        if drawn := roofline(marks, colours.model_part_colours(layers.model())):
            return drawn
    return roofline(run.timings[phase].means(lambda place: place), palette)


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


def _metrics(runs: Sequence[Run], scores: Sequence[Scores]) -> list[dict[str, Any]]:
    found = {name: None for one in scores for name in one.latest}
    names = [name for name in _METRICS | found if name in found]
    return [
        _curve(
            runs,
            _METRICS.get(name, name),
            [one.latest.get(name) for one in scores],
            [one.bins.series(name) if index < MOST_METRIC_CHARTS else [] for one in scores],
        )
        for index, name in enumerate(names)
    ]


def _progress(runs: Sequence[Run]) -> list[dict[str, Any]]:
    losses = [run.losses.series("loss") for run in runs]
    latest = [series[-1].mean if series else None for series in losses]
    loss = [_curve(runs, "Loss", latest, losses)] if any(losses) else []
    return loss + _metrics(runs, [run.validation for run in runs])


def _curve(
    runs: Sequence[Run], name: str, latest: Sequence[float | None], bins: Sequence[list[Bin]]
) -> dict[str, Any]:
    series = list(zip(bins, RUNS[-len(runs) :], strict=True))
    drawn = any(len(one) > 1 for one in bins)
    return {
        "name": name,
        "latest": [cells.number(value).text for value in latest],
        "chart": charts.curves(series, _axis(runs), (3.0, 1.75)) if drawn else None,
    }


def _resources(run: Run, label: str, phase: str) -> Iterator[Card]:
    for record in run.latest.get(("memory_profile", phase), [])[-1:]:
        shown = {"memory": model_tables.memory_table(record)}
        if layers := run.layers.get(phase):
            shown["keepers"] = model_tables.keepers_table(layers.model())
        hint = f"In {summary.PHASES.get(phase, phase)} iteration {record['iter']:,}."
        if record.get("device") == "cpu":
            hint += " On a CPU, the last two are those of the whole process."
        yield Card(_titled("Memory", label), hint, shown)
    if transforms := run.transforms.get(phase):
        hint = (
            "In the pipeline's order. A loader's workers, if it has any, do this beside the step."
        )
        table = model_tables.transforms_table(transforms)
        yield Card(_titled("Data pipeline", label), hint, {"transforms": table})


def _groups(run: Run, label: str) -> Iterator[Card]:
    for record in run.latest.get(("model_accuracy", "train"), [])[-1:]:
        hint = f"The sample at iteration {record['iter']:,}, with the positives of training."
        for field, title in ("classes", "Class"), ("sizes", "Size"):
            if record.get(field):
                table = model_tables.groups_table(title, record[field])
                yield Card(_titled(f"By {title.lower()}", label), hint, {field: table})


def _titled(title: str, label: str) -> str:
    return f"{title}, run {label}" if label else title


def _differences(runs: Sequence[Run]) -> cells.Table:
    rows = [
        [cells.Cell(kind), *(cells.Cell(text, style="name") for text in texts)]
        for kind, *texts in (differences(*runs) if len(runs) == 2 else [])
    ]
    return cells.Table(["Kind", "Setting", "A", "B"], 4, rows)

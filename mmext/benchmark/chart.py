"""The chart: each library's time for each workload, on a logarithmic axis."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from .rows import REFERENCE, Measurement, Row
from .tables import SETTINGS, format_number

_PLAIN = "plain copy or convolution"
# Shapes as well as colours tell the libraries apart.
_MARKS = {
    "mmext": ("#2563eb", "o"),
    "mmcv": ("#f08c1a", "s"),
    "torchvision": ("#12a08b", "^"),
    "paddle": ("#9254de", "D"),
    "release": ("#d6336c", "X"),
    REFERENCE: ("#8793a8", "x"),
    _PLAIN: ("#1c2433", "|"),
}
_STYLE: Any = {
    "svg.hashsalt": "mmext",
    "font.size": 9,
    "text.parse_math": False,
    "axes.axisbelow": True,
    "ytick.major.size": 0,
    **{f"axes.spines.{side}": False for side in ("top", "left", "right")},
}


def _timings(row: Row) -> dict[str, Measurement]:
    return {"mmext": row.mmext, **row.peers, _PLAIN: next(iter(row.plain.values()), Measurement())}


def draw(rows: Sequence[Row], device: str, path: Path) -> None:
    """Draw the rows that are in the first row's setting."""
    setting = [getattr(rows[0], name) for name in SETTINGS]
    rows = [row for row in rows if [getattr(row, name) for name in SETTINGS] == setting]
    with matplotlib.style.context(_STYLE, after_reset=True):
        figure = Figure(figsize=(10, 1.6 + 0.22 * len(rows)), layout="constrained")
        axes = figure.subplots()
        for name, (colour, marker) in _MARKS.items():
            timed = [(y, _timings(row).get(name, Measurement())) for y, row in enumerate(rows)]
            timed = [(y, timing) for y, timing in timed if timing.median_ms]
            if timed:
                ys, turns = [y for y, _ in timed], [timing.turns_ms for _, timing in timed]
                axes.hlines(ys, list(map(min, turns)), list(map(max, turns)), colour, linewidth=1)
                medians: Any = [timing.median_ms for _, timing in timed]
                axes.plot(medians, ys, marker, color=colour, markersize=5, label=name)

        axes.set(xscale="log", ylim=(len(rows) - 0.5, -0.5), xlabel="milliseconds a call")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.grid(color="#e8ebf0")
        places = range(len(rows))
        axes.set_yticks(places, [f"{r.operator}, {r.workload}, {r.passes}" for r in rows])
        ratios = [row.speed_up_over_peers() for row in rows]
        if any(ratios):
            right = axes.secondary_yaxis("right", ylabel="speed-up over the fastest other library")
            right.set_yticks(places, [format_number(ratio) if ratio else "" for ratio in ratios])
            right.spines["right"].set_visible(False)
        figure.suptitle("{}: {}, {}, threads: {}, {}".format(device, *setting))
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(_MARKS), frameon=False)
        figure.savefig(path, metadata={"Date": None})

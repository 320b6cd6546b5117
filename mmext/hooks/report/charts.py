"""The charts over iterations."""

import math
from collections.abc import Mapping, Sequence

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from mmext.visualization.html.canvas import HALF, canvas
from mmext.visualization.html.colours import ALARM

from ..breakdown import DATA, REST
from . import colours
from .bins import Bin, Bins
from .timing import STEP, Timing

Size = tuple[float, float]  # In inches.


def beside_table(rows: int) -> Size:
    """The size of a chart that is about as tall as a table, with its legend."""
    return HALF[0], min(max(HALF[1], 0.28 * rows), 5.0)


def time_by_operator(timing: Timing, palette: Mapping[str, str], axis: str, size: Size) -> Markup:
    """The iteration as a stack: the operators, the rest of the step, and the wait for data."""
    rows = [row for row in timing.bins.rows() if STEP in row]
    operators = list(timing.operators())
    layers = [
        [row["op", op].total / row[STEP].count if ("op", op) in row else 0.0 for row in rows]
        for op in operators
    ]
    rest = [max(row[STEP].mean - sum(ms[i] for ms in layers), 0.0) for i, row in enumerate(rows)]
    layers += [rest, [row[DATA].mean if DATA in row else 0.0 for row in rows]]
    fills = [*(palette[op] for op in operators), colours.PARTS[REST], colours.PARTS[DATA]]
    x = [row[STEP].middle for row in rows]
    with canvas(*size) as chart:
        axes = _over_iterations(chart.figure.add_subplot(), axis)
        axes.stackplot(x, layers, colors=fills, linewidth=0)
        axes.set(xlim=(x[0], x[-1]), ylabel="ms per iteration")
        axes.set_ylim(bottom=0)
        return chart.svg("Time per iteration, by operator, over the run")


def curves(
    series: Sequence[tuple[list[Bin], str]], axis: str, size: Size, unit: str = ""
) -> Markup:
    """The means of each series, in its colour, on an axis that includes zero."""
    with canvas(*size) as chart:
        axes = _over_iterations(chart.figure.add_subplot(), axis)
        for bins, colour in series:
            x, y = [one.middle for one in bins], [one.mean for one in bins]
            axes.plot(x, y, color=colour, marker="o" if len(x) < 30 else "", markersize=3)
        axes.update_datalim([(0, 0)], updatex=False)
        axes.autoscale_view()
        axes.set_ylabel(unit)
        return chart.svg("Values over the run")


def errors(bins: Bins, palette: Mapping[str, str], axis: str) -> Markup:
    """Each operator's worst error over its threshold, on a scale with rows for 0 and infinity."""
    series = {op: found for op in palette if (found := bins.series(op))}
    shares = [one.highest for found in series.values() for one in found]
    powers = [math.log10(share) for share in shares if 0 < share < math.inf]
    low, high = math.floor(min([*powers, -2])), math.ceil(max([*powers, 1]))
    stride = math.ceil((high - low) / 6)
    ticks = {float(p): power_of_ten(p) for p in range(low, high + 1) if p % stride == 0}
    floor, ceiling = low - stride, high + stride
    ticks[floor] = "exact"
    if math.inf in shares:
        ticks[ceiling] = "\N{INFINITY}"
    top = max(*ticks, high) + 0.3 * stride

    def height(share: float) -> float:
        return floor if share <= 0 else ceiling if share == math.inf else math.log10(share)

    with canvas(*HALF) as chart:
        axes = _over_iterations(chart.figure.add_subplot(), axis)
        axes.axhspan(0, top, color=ALARM, alpha=0.06, linewidth=0)
        axes.axhline(0, color=ALARM, linewidth=1, linestyle=(0, (4, 3)))
        axes.text(
            0.01, 0.08 * stride, "threshold", color=ALARM, va="bottom",
            transform=axes.get_yaxis_transform(),
        )  # fmt: skip
        for op, found in series.items():
            x, y = [one.middle for one in found], [height(one.highest) for one in found]
            marker = "o" if len(x) < 30 else ""
            (line,) = axes.plot(x, y, color=palette[op], linewidth=1.2, marker=marker, markersize=3)
            chart.tip(line, op)
            if failed := [point for point in zip(x, y, strict=True) if point[1] > 0]:
                (marks,) = axes.plot(*zip(*failed, strict=True), "x", color=ALARM)
                chart.tip(marks, f"{op} failed")
        axes.set_yticks(list(ticks), list(ticks.values()))
        axes.set(ylim=(floor - 0.4 * stride, top), ylabel="error / threshold")
        return chart.svg("Each operator's error against its threshold, over the run")


def power_of_ten(power: int) -> str:
    return f"{10.0**power:g}" if -4 < power < 5 else f"1e{power}"


def _over_iterations(axes: Axes, label: str) -> Axes:
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(False, axis="x")
    axes.set_xlabel(label)
    return axes

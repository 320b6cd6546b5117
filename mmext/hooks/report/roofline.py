"""The roofline chart. Its axes hold logarithms to base ten."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes

from mmext.visualization.html.canvas import HALF, Canvas, canvas
from mmext.visualization.html.cells import figure, layer_name
from mmext.visualization.html.colours import INK, RUNS

from .charts import power_of_ten
from .timing import Place, Work

MOST_MARKS, MOST_NAMED = 100, 5


class Point(NamedTuple):
    """A layer's operator, and the device's peak rates for calls of its size and data type."""

    flops_per_byte: float
    gflops: float
    peak_gflops: float
    peak_gbytes: float

    @classmethod
    def of(cls, work: Work) -> "Point":
        return cls(
            work.flops / work.bytes,
            work.flops / work.ms / 1e6,
            work.flops / work.compute_ms / 1e6,
            work.bytes / work.io_ms / 1e6,
        )


class Roofline(NamedTuple):
    """The chart, its legend, and the names of the marks that bear the numbers from 1."""

    chart: Markup
    legend: list[tuple[str, str]]
    names: list[str]


def roofline(layers: Mapping[Place, Work], palette: Mapping[str, str]) -> Roofline | None:
    """A mark for each of the slowest layers. Those without arithmetic get their own strip.

    A place's ``op`` chooses its colour. It is an operator, or the part of the model with the layer.
    """
    rated = [(p, w) for p, w in layers.items() if min(w.ms, w.bytes, w.io_ms) > 0][:MOST_MARKS]
    if not rated:
        return None
    named = [place for place, _ in rated[:MOST_NAMED]]
    numbered: list[tuple[float, float, int]] = []
    points = {p: Point.of(w) for p, w in rated if min(w.flops, w.compute_ms) > 0}
    copies = {place: work.io_ms / work.ms for place, work in rated if place not in points}
    with canvas(*HALF) as chart:
        widths = [width for width, marks in ((7, points), (1, copies)) if marks]
        grid = chart.figure.add_gridspec(1, len(widths), width_ratios=widths, wspace=0.25)

        def mark(axes: Axes, place: Place, x: float, y: float, rate: str) -> None:
            size = 4.5 + 7.5 * math.sqrt(layers[place].ms / rated[0][1].ms)
            text = f"{rate}, {figure(layers[place].ms)} ms per iteration"
            _mark(chart, axes, place, (x, y), size, palette[place.op], text)
            if place in named:
                numbered.append((x, y, named.index(place) + 1))

        if points:
            axes = chart.figure.add_subplot(grid[0])
            _draw_roof(axes, list(points.values()))
            for place, point in points.items():
                x, y = math.log10(point.flops_per_byte), math.log10(point.gflops)
                mark(axes, place, x, y, f"{figure(point.gflops)} GFLOP/s")
            _draw_numbers(axes, numbered)
            numbered.clear()
        if copies:
            axes = chart.figure.add_subplot(grid[len(widths) - 1])
            _draw_strip(axes, max(copies.values()))
            for index, (place, share) in enumerate(copies.items()):
                mark(axes, place, (index + 1) / (len(copies) + 1), share, f"{share:.0%} of a copy")
            _draw_numbers(axes, numbered)
        svg = chart.svg("Each layer's rate of arithmetic against the device's limits")
    shown = {place.op for place, _ in rated}
    return Roofline(
        svg,
        [(layer_name(op), colour) for op, colour in palette.items() if op in shown],
        [f"{_name(place)}: {figure(layers[place].ms)} ms" for place in named],
    )


def _name(place: Place) -> str:
    layer = layer_name(place.layer)
    if place.op == (place.layer or "").partition(".")[0] and place.layer is not None:
        return f"{layer} {place.direction}"
    return f"{place.op} {place.direction} in {layer}"


def _draw_numbers(axes: Axes, marks: list[tuple[float, float, int]]) -> None:
    """The slowest layers often lie together, so their numbers fan out, towards the middle."""
    middle = sum(axes.get_ylim()) / 2
    for index, (x, y, number) in enumerate(sorted(marks)):
        offset = 16 * (index - (len(marks) - 1) / 2), -48 if y > middle else 48
        axes.annotate(
            str(number), (x, y), offset, textcoords="offset points", ha="center", va="center",
            weight="bold", arrowprops={"arrowstyle": "-", "color": INK, "linewidth": 0.5},
        )  # fmt: skip


def _mark(
    chart: Canvas,
    axes: Axes,
    place: Place,
    where: tuple[float, float],
    size: float,
    colour: str,
    text: str,
) -> None:
    shape = "o" if place.direction == "forward" else "^"
    (dot,) = axes.plot(*where, shape, color=colour, ms=size, mec="white", mew=0.7, alpha=0.9)
    chart.tip(dot, f"{_name(place)}: {text}")


def _draw_roof(axes: Axes, points: list[Point]) -> None:
    logs = np.log10(points)
    (least_x, least_y, low_peak, low_rate), (most_x, most_y, peak, rate) = logs.min(0), logs.max(0)
    ridges = [peak - rate, low_peak - low_rate]
    left, right = min(least_x, min(ridges) - 0.7) - 0.3, max(most_x, max(ridges) + 0.7) + 0.3
    bottom, top = min(least_y, peak - 1) - 0.3, max(most_y, peak) + 0.4
    x = np.sort([left, *ridges, right])
    roof, lowest = np.minimum(x + rate, peak), np.minimum(x + low_rate, low_peak)
    axes.fill_between(x, lowest, roof, color=RUNS[0], alpha=0.18, linewidth=0)
    axes.plot(x, roof, color=INK, linewidth=1.2)
    axes.text(right, peak + 0.04, f"{figure(10**peak)} GFLOP/s", ha="right", va="bottom")
    axes.text(ridges[0] - 0.3, peak - 0.15, f"{figure(10**rate)} GB/s", ha="right", va="bottom")
    for axis, low, high in ((axes.xaxis, left, right), (axes.yaxis, bottom, top)):
        powers = range(math.ceil(low), math.floor(high) + 1, math.ceil((high - low) / 7))
        axis.set_ticks(powers, [power_of_ten(power) for power in powers])
    axes.set(xlim=(left, right), ylim=(bottom, top), xlabel="FLOP per byte", ylabel="GFLOP/s")


def _draw_strip(axes: Axes, highest: float) -> None:
    axes.axhline(1, color=INK, linewidth=1.2)
    axes.set(
        xlim=(0, 1), ylim=(0, max(highest, 1) * 1.14), xlabel="no arithmetic:\nshare of a copy"
    )
    axes.set_xticks([])
    axes.set_yticks([0, 0.5, 1], ["0", "50%", "100%"])

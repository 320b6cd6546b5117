"""The tables of one run, and of two side by side."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from mmext.visualization.html.cells import (
    ABSENT,
    Cell,
    Table,
    count,
    error,
    layer_name,
    number,
    share,
    time_ratio,
)

from . import colours
from .checks import CheckCounts, Checks
from .noise import Mean, differ
from .timing import ITERATION, STEP, Place, Timing, Work


class Slice(NamedTuple):
    """A part of the iteration: an operator in one direction, or with no direction another part."""

    name: str
    direction: str
    colour: str
    ms: float
    calls: float | None = None


def slices(timings: Sequence[Timing], palette: Mapping[str, str]) -> list[list[Slice]]:
    """Each run's iteration in parts, cut no finer than the records of all the runs allow."""
    detail = min(timing.detail for timing in timings)
    others = [timing.other_parts(detail) for timing in timings]
    ranked = [sorted(parts, key=lambda name: -parts[name]) for parts in others]
    greys = colours.other_part_colours(list(dict.fromkeys(name for run in ranked for name in run)))
    result = []
    for timing, parts, names in zip(timings, others, ranked, strict=True):
        order = list(timing.operators())
        kernels = timing.means(lambda place: (place.op, place.direction))
        operators = [
            Slice(op, direction, palette[op], work.ms, work.calls)
            for (op, direction), work in kernels.items()
        ]
        operators.sort(key=lambda one: (order.index(one.name), one.direction != "forward"))
        result.append(operators + [Slice(name, "", greys[name], parts[name]) for name in names])
    return result


def parts_table(timings: Sequence[Timing], runs: Sequence[list[Slice]]) -> Table:
    unit = ITERATION if all(timing.detail for timing in timings) else STEP
    whole = f"whole {unit}"
    totals = [sum(one.ms for one in run) for run in runs]
    if len(runs) == 1:
        rows = [
            [
                *_slice_labels(one),
                count(one.calls) if one.direction else Cell(""),
                number(one.ms),
                share(one.ms, totals[0]),
            ]
            for one in runs[0]
        ]
        total = [Cell(whole), Cell(""), Cell(""), number(totals[0]), share(totals[0], totals[0])]
        return Table(["Part", "Direction", "Calls", "ms", "Share"], 2, rows, total)
    first, second = ({one[:3]: one.ms for one in run} for run in runs)
    labels = {one[:3]: _slice_labels(one) for run in runs for one in run}
    keys = sorted(labels, key=lambda key: not key[1])
    rows = [
        [*labels[k], *_times(timings, k[:2] if k[1] else k[0], first.get(k), second.get(k))]
        for k in keys
    ]
    total = [Cell(whole), Cell(""), *_times(timings, unit, *totals)]
    return Table(["Part", "Direction", "A, ms", "B, ms", "B / A"], 2, rows, total)


def layers_table(timings: Sequence[Timing], palette: Mapping[str, str]) -> Table:
    runs = [timing.means(lambda place: place) for timing in timings]

    def labels(place: Place) -> list[Cell]:
        op = Cell(place.op, colour=palette[place.op])
        return [Cell(layer_name(place.layer), style="name"), op, Cell(place.direction)]

    header = ["Layer", "Operator", "Direction"]
    if len(runs) == 1:
        rows = [[*labels(place), *_rates(work)] for place, work in runs[0].items()]
        header += ["Calls", "ms", "GB/s", "GFLOP/s", "I/O efficiency", "Compute efficiency"]
    else:
        first, second = ({place: work.ms for place, work in run.items()} for run in runs)
        rows = [
            [*labels(p), *_times(timings, p, first.get(p), second.get(p))] for p in first | second
        ]
        header += ["A, ms", "B, ms", "B / A"]
    return Table(header, 3, rows)


def ranks_table(timing: Timing) -> Table:
    rows = [
        [
            Cell(str(rank), rank),
            count(totals.iterations),
            number(totals.data_ms / totals.iterations if timing.detail else None),
            number(totals.step_ms / totals.iterations),
            number(totals.operators_ms / totals.iterations),
        ]
        for rank, totals in sorted(timing.ranks.items())
        if totals.iterations
    ]
    return Table(["Rank", "Sampled iterations", "Data, ms", "Step, ms", "Operators, ms"], 1, rows)


def checks_table(runs: Sequence[Checks], palette: Mapping[str, str]) -> Table:
    def measures(tally: CheckCounts | None) -> list[Cell]:
        if tally is None:
            return [Cell(ABSENT)] * 4
        style = "bad" if tally.failures else ""
        return [
            count(tally.checks),
            count(tally.failures)._replace(style=style),
            error(tally.error)._replace(style=style),
            error(tally.threshold),
        ]

    failed = {key for run in runs for key, tally in run.tallies.items() if tally.failures}
    keys = {key for run in runs for key in run.tallies}
    rows = [
        [
            *(Cell(key[0], colour=palette[key[0]]), Cell(key[1]), Cell(key[2] or ABSENT)),
            *(cell for run in runs for cell in measures(run.tallies.get(key))),
        ]
        for key in sorted(keys, key=lambda k: (k not in failed, k[0], k[1] != "forward", k))
    ]
    names = ["Checks", "Failed", "Worst error", "Threshold"]
    if len(runs) == 2:
        names = [f"{run}, {name.lower()}" for run in "AB" for name in names]
    return Table(["Operator", "Direction", "Type", *names], 3, rows)


def _slice_labels(one: Slice) -> list[Cell]:
    return [Cell(one.name, colour=one.colour), Cell(one.direction, style="muted")]


def compared(first: Mean | None, second: Mean | None) -> list[Cell]:
    """Two runs' times and their ratio."""
    a, b = (None if mean is None else mean.value for mean in (first, second))
    sure = first is not None and second is not None and differ(first, second)
    return [number(a), number(b), time_ratio(a, b, sure=sure)]


def _times(timings: Sequence[Timing], key: Hashable, *times: float | None) -> list[Cell]:
    pairs = zip(timings, times, strict=True)
    return compared(*(None if ms is None else Mean(ms, t.error(key)) for t, ms in pairs))


def _rates(work: Work) -> list[Cell]:
    io, compute = share(work.io_ms, work.ms), share(work.compute_ms, work.ms)
    if work.io_ms >= work.compute_ms:
        io = io._replace(style="limit")
    else:
        compute = compute._replace(style="limit")
    return [
        count(work.calls),
        number(work.ms),
        number(work.bytes / work.ms / 1e6 if work.ms else None),
        number(work.flops / work.ms / 1e6 if work.ms and work.flops else None),
        io,
        compute if work.flops else Cell(ABSENT),
    ]

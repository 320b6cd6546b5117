"""The report's tables, from the statistics of ``errors.json``."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mmext.visualization.html.cells import ABSENT, Cell, Table, count, share

from .stats import LARGE_ERROR, size_range

Stats = Mapping[str, Any]

MAX_MATRIX_CLASSES = 20
# The shares of its row from which a cell of the matrix gets each darker shade.
_SHADES = (0.05, 0.2, 0.5)


def decimal(value: float | None, places: int = 3) -> Cell:
    return Cell(ABSENT) if value is None else Cell(f"{value:.{places}f}", value)


def _by_class(stats: Stats, header: list[str], cells: Callable[[Stats], list[Cell]]) -> Table:
    rows = [[Cell(one["name"]), *cells(one)] for one in stats["classes"]]
    return Table(["class", *header], 1, rows, [Cell("all"), *cells(stats["all"])])


def overview(stats: Stats) -> Table:
    def cells(one: Stats) -> list[Cell]:
        hits, alarms = one["hits"], sum(one["false_alarms"].values())
        shares = share(hits, one["objects"]), share(hits, hits + alarms)
        return [count(one["objects"]), decimal(one["ap"]), *shares, decimal(one["best_score_thr"])]

    return _by_class(stats, ["objects", "AP", "recall", "precision", "best threshold"], cells)


def kinds(stats: Stats, key: str) -> Table:
    """The table of ``'misses'`` or of ``'false_alarms'``."""
    header = ["total", *stats["all"][key]]
    return _by_class(
        stats,
        header,
        lambda one: [count(n) for n in (sum(one[key].values()), *one[key].values())],
    )


def confusions(stats: Stats) -> Table:
    rows = [
        [Cell(one["object"]), Cell(one["detected_as"]), count(one["count"])]
        for one in stats["confusions"]
    ]
    return Table(["object", "detected as", "times"], 2, rows)


def confusion_matrix(stats: Stats) -> Table:
    """The classes that occur. Of many, those with the most confusions, and the rest as one."""
    counts = np.array(stats["confusion_matrix"])
    mistakes = counts - np.diag(counts.diagonal())
    confused = mistakes[:-1, :-1].sum(axis=0) + mistakes[:-1, :-1].sum(axis=1)
    present = np.flatnonzero((counts.sum(axis=0) + counts.sum(axis=1))[:-1])
    errors = mistakes.sum(axis=0) + mistakes.sum(axis=1)
    ranked = present[np.lexsort((-errors[present], -confused[present]))]
    shown = np.sort(
        ranked[:MAX_MATRIX_CLASSES] if ranked[MAX_MATRIX_CLASSES + 1 :].size else ranked
    )
    groups = [(stats["classes"][label]["name"], [label]) for label in shown]
    if rest := ranked[len(shown) :].tolist():
        groups.append((f"{len(rest)} other classes", rest))

    rows = []
    for place, (name, true) in enumerate([*groups, ("no object", [-1])]):
        row = [int(counts[np.ix_(true, given)].sum()) for _, given in [*groups, ("", [-1])]]
        cells = [Cell(name)]
        for column, number in enumerate(row):
            shade = np.searchsorted(_SHADES, number / max(sum(row), 1), side="right")
            style = f"{'hit' if column == place else 'mistake'} shade{shade}"
            cells.append(Cell(f"{number:,}", number, style) if number else Cell("", 0))
        rows.append(cells)
    return Table(["object", *(name for name, _ in groups), "missed"], 1, rows)


def angles(stats: Stats) -> Table:
    def cells(one: Stats) -> list[Cell]:
        oblong, square = one["angle_error"]["oblong"], one["angle_error"]["near_square"]
        return [
            count(oblong["objects"]),
            decimal(oblong["median"], 1),
            decimal(oblong["p90"], 1),
            share(oblong[f"over_{LARGE_ERROR}"], oblong["objects"]),
            count(square["objects"]),
            decimal(square["median"], 1),
        ]

    header = ["oblong", "median", "90th pct.", f"over {LARGE_ERROR}°", "near square", "median"]
    return _by_class(stats, header, cells)


def sizes(stats: Stats) -> Table:
    def cell(size: Stats) -> Cell:
        ap = decimal(size["ap"])
        return ap._replace(text=f"{ap.text} ({size['objects']:,})") if size["objects"] else ap

    header = [size_range(size) for size in stats["all"]["by_size"]]
    return _by_class(stats, header, lambda one: list(map(cell, one["by_size"].values())))

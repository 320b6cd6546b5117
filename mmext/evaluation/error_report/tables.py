"""The report's tables, from the statistics of ``errors.json``."""

from collections.abc import Callable, Mapping
from typing import Any

from mmext.visualization.html.cells import ABSENT, Cell, Table, count, share

from .stats import LARGE_ERROR, size_range

Stats = Mapping[str, Any]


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

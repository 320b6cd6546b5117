"""The report's tables, from the figures of ``errors.json``."""

from collections.abc import Callable, Mapping
from typing import Any

from mmext.visualization.html.cells import ABSENT, Cell, Table, count, share

from .figures import FAR_OFF, size_range

Figures = Mapping[str, Any]


def decimal(value: float | None, places: int = 3) -> Cell:
    return Cell(ABSENT) if value is None else Cell(f"{value:.{places}f}", value)


def _by_class(figures: Figures, header: list[str], cells: Callable[[Figures], list[Cell]]) -> Table:
    rows = [[Cell(one["name"]), *cells(one)] for one in figures["classes"]]
    return Table(["class", *header], 1, rows, [Cell("all"), *cells(figures["all"])])


def overview(figures: Figures) -> Table:
    def cells(one: Figures) -> list[Cell]:
        hits, alarms = one["hits"], sum(one["false_alarms"].values())
        shares = share(hits, one["objects"]), share(hits, hits + alarms)
        return [count(one["objects"]), decimal(one["ap"]), *shares, decimal(one["best_score_thr"])]

    return _by_class(figures, ["objects", "AP", "recall", "precision", "best threshold"], cells)


def kinds(figures: Figures, key: str) -> Table:
    """The table of ``'misses'`` or of ``'false_alarms'``."""
    header = ["total", *figures["all"][key]]
    return _by_class(
        figures,
        header,
        lambda one: [count(n) for n in (sum(one[key].values()), *one[key].values())],
    )


def confusions(figures: Figures) -> Table:
    rows = [
        [Cell(one["object"]), Cell(one["detected_as"]), count(one["count"])]
        for one in figures["confusions"]
    ]
    return Table(["object", "detected as", "times"], 2, rows)


def angles(figures: Figures) -> Table:
    def cells(one: Figures) -> list[Cell]:
        oblong, square = one["angle_error"]["oblong"], one["angle_error"]["near_square"]
        return [
            count(oblong["objects"]),
            decimal(oblong["median"], 1),
            decimal(oblong["p90"], 1),
            share(oblong[f"over_{FAR_OFF}"], oblong["objects"]),
            count(square["objects"]),
            decimal(square["median"], 1),
        ]

    header = ["oblong", "median", "90th pct.", f"over {FAR_OFF}°", "near square", "median"]
    return _by_class(figures, header, cells)


def sizes(figures: Figures) -> Table:
    def cell(size: Figures) -> Cell:
        ap = decimal(size["ap"])
        return ap._replace(text=f"{ap.text} ({size['objects']:,})") if size["objects"] else ap

    header = [size_range(size) for size in figures["all"]["by_size"]]
    return _by_class(figures, header, lambda one: list(map(cell, one["by_size"].values())))

"""The rows as tables, in plain text or in Markdown."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mmext.utils import format_table

from .goals import goals
from .rows import REFERENCE, Measurement, Row

SETTINGS = ("dtype", "layout", "threads", "instruction_set")


class _Table(NamedTuple):
    """``numeric_columns`` is the number of columns at the end that are aligned to the right."""

    caption: str
    header: list[str]
    cells: list[list[str]]
    numeric_columns: int


def format_number(value: float | None) -> str:
    """Three digits, and no exponent."""
    if value is None:
        return "-"
    return f"{value:.{max(0, 2 - math.floor(math.log10(value))) if value else 0}f}"


def format_timing(timing: Measurement | None) -> str:
    if timing is None or timing.status == "lacks":
        return "-"
    if timing.status != "timed":
        return timing.status
    return format_number(timing.median_ms) + (
        "" if timing.spread is None else f" ±{timing.spread:.0%}"
    )


def _megabytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e6:.1f}"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _format_ratio(top: float | None, bottom: float | None) -> str:
    return format_number(top / bottom if top and bottom else None)


class _Tables:
    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        varied = [name for name in SETTINGS if len({getattr(row, name) for row in rows}) > 1]
        self.fixed = [name for name in SETTINGS if name not in varied]
        self.keys = ["operator", "workload", "passes", *varied]
        self.header = [key.replace("_", " ") for key in self.keys]

    def label(self, row: Row) -> list[str]:
        return [str(getattr(row, key)) for key in self.keys]

    def times(self) -> _Table:
        peers = list(dict.fromkeys(name for row in self.rows for name in row.peers))
        columns = ["mmext", *peers, "speed-up", "plain", "over plain"]
        columns += ["peak MB", "extra MB", "bandwidth", "compute"]
        cells = []
        for row in self.rows:
            plain = next(iter(row.plain.values()), None)
            cells.append(
                [
                    *self.label(row),
                    *map(format_timing, [row.mmext, *map(row.peers.get, peers)]),
                    format_number(row.speed_up_over_peers()),
                    format_timing(plain),
                    _format_ratio(row.mmext.median_ms, plain.median_ms if plain else None),
                    *map(_megabytes, (row.peak_bytes, row.extra_bytes)),
                    *map(_percent, (row.io_efficiency, row.compute_efficiency)),
                ]
            )
        fixed = [f"{name.replace('_', ' ')} {getattr(self.rows[0], name)}" for name in self.fixed]
        caption = ", ".join(["Milliseconds a call", *fixed])
        caption += ". The speed-up is over the fastest other library."
        return _Table(caption, self.header + columns, cells, len(columns))

    def growth(self) -> _Table:
        columns = ["work", "time", "peak memory", "extra MB before", "extra MB after"]
        cells = [
            [
                *self.label(row),
                format_number(row.work_over(base)),
                _format_ratio(row.mmext.median_ms, base.mmext.median_ms),
                _format_ratio(row.peak_bytes, base.peak_bytes),
                *map(_megabytes, (base.extra_bytes, row.extra_bytes)),
            ]
            for row in self.rows
            for base in self.rows
            if row.grew_from(base) and row.mmext.median_ms and base.mmext.median_ms
        ]
        caption = "Growth: each large workload as a multiple of its standard one."
        return _Table(caption, self.header + columns, cells, len(columns))

    def goals(self) -> _Table:
        verdicts = {True: "met", False: "MISSED", None: "not measured"}
        cells = [
            [
                *self.label(goal.row),
                goal.measure,
                format_number(goal.value),
                f"{'<=' if goal.at_most else '>='} {goal.bound:g}",
                verdicts[goal.met],
            ]
            for goal in goals(self.rows)
        ]
        caption = "Goals, for float32, contiguous input and two threads."
        return _Table(caption, [*self.header, "measure", "value", "goal", "verdict"], cells, 3)

    def slower(self) -> _Table | str:
        compared = [(row, peer) for row in self.rows if (peer := row.fastest_peer())]
        cells = [
            [*self.label(row), peer, format_number(ratio)]
            for row, peer in compared
            if (ratio := row.speed_up(row.peers[peer])) and ratio < 1
        ]
        if not compared:
            return "No other library was timed."
        caption = f"mmext is slower than a peer in {len(cells)} of {len(compared)} rows with one."
        return _Table(caption, [*self.header, "peer", "speed-up"], cells, 1) if cells else caption

    def notes(self) -> _Table:
        cells = [
            [*self.label(row), name, timing.status, timing.note]
            for row in self.rows
            for name, timing in {"mmext": row.mmext, **row.peers}.items()
            if timing.note and timing.status != "lacks" and name != REFERENCE
        ]
        return _Table("Notes.", [*self.header, "library", "status", "note"], cells, 0)


def describe_machine(machine: dict[str, Any]) -> str:
    variables = "".join(f", {name}={value}" for name, value in machine["variables"].items())
    peers = "; ".join(f"{name} {line}" for name, line in machine["peers"].items())
    return (
        f"mmext {machine['mmext']}, torch {machine['torch']}, compiler {machine['compiler']}, "
        f"{machine['device']}{variables}.\nPeers: {peers}."
    )


def render(machine: dict[str, Any], rows: Sequence[Row], *, markdown: bool = False) -> str:
    tables = _Tables(rows)
    parts = [describe_machine(machine)]
    for part in (tables.times(), tables.notes(), tables.growth(), tables.goals(), tables.slower()):
        if isinstance(part, str):
            parts.append(part)
        elif part.cells:
            labels = len(part.header) - part.numeric_columns
            plain = format_table(part.header, part.cells, labels=labels)
            parts += [part.caption, "\n".join(_markdown(part, labels)) if markdown else plain]
    return "\n\n".join(parts)


def _markdown(table: _Table, labels: int) -> Iterator[str]:
    def escaped(cell: str) -> str:
        return re.sub(r"[\\|`*]|<(?!=)|(?<=\])\(", r"\\\g<0>", cell)

    rule = ["---"] * labels + ["---:"] * table.numeric_columns
    for cells in (table.header, rule, *table.cells):
        yield f"| {' | '.join(map(escaped, cells))} |"

"""The tables of the page as plain data, and how numbers are written in them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

ABSENT = "\N{EN DASH}"
TIMES = "\N{MULTIPLICATION SIGN}"


class Cell(NamedTuple):
    """A cell's text, the number that it sorts by, a CSS class, and the colour of a mark."""

    text: str
    value: float | None = None
    style: str = ""
    colour: str | None = None


@dataclass
class Table:
    """The first ``labels`` columns hold names, and the others numbers."""

    header: list[str]
    labels: int
    rows: list[list[Cell]]
    total: list[Cell] | None = None


def figure(value: float) -> str:
    """Three significant digits or more, with an exponent only for very small numbers."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    if abs(value) < 1e-4:
        return f"{value:.1e}"
    rounded = float(f"{value:.3g}")
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(rounded))))}f}"


def number(value: float | None) -> Cell:
    return Cell(ABSENT) if value is None else Cell(figure(value), value)


def count(value: float | None) -> Cell:
    return Cell(ABSENT) if value is None else Cell(f"{value:,.1f}".removesuffix(".0"), value)


def mebibytes(size: float | None) -> Cell:
    return number(size / 2**20 if size else None)


def share(part: float, whole: float) -> Cell:
    return Cell(f"{part / whole:.1%}", part / whole) if whole else Cell(ABSENT)


def error(value: float) -> Cell:
    return Cell("not finite" if value == math.inf else f"{value:.1e}" if value else "0", value)


def time_ratio(first: float | None, second: float | None, *, sure: bool) -> Cell:
    """The second time over the first, coloured if it is ``sure`` and off by more than a tenth."""
    if not first or second is None:
        return Cell(ABSENT)
    ratio = second / first
    style = "good" if ratio < 1 / 1.1 else "bad" if ratio > 1.1 else ""
    return Cell(f"{figure(ratio)}{TIMES}", ratio, style if sure else "muted")


def layer_name(layer: str | None) -> str:
    return "(unknown)" if layer is None else layer or "(the model)"

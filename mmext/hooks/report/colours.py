"""The page's colours. An operator keeps its own in every chart and table."""

from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING

from ..breakdown import DATA, OPTIMISER, PYTHON, REST
from ..layer_tree import Layer

if TYPE_CHECKING:
    from .run import Run

PARTS = {DATA: "#e4d5b7", REST: "#c5cddb", OPTIMISER: "#c9dbcb", PYTHON: "#e3e6ec"}
# No red, which is kept for failures, and no grey, which is kept for what is not an operator.
_OPERATORS = (
    *("#2563eb", "#f08c1a", "#12a08b", "#9254de", "#e0609f"),
    *("#45b6e8", "#86a91c", "#96613a", "#1f3a7a", "#d9b500"),
)
_GREYS = ("#a2aec4", "#c5cddb", "#b1bbce", "#d3d9e4", "#8f9cb5", "#bcc5d5")


def operator_colours(runs: Sequence["Run"]) -> dict[str, str]:
    timed = [op for run in runs for timing in run.timings.values() for op in timing.operators()]
    checked = [op for run in runs for op, _, _ in run.checks.tallies]
    return dict(zip(dict.fromkeys(timed + checked), cycle(_OPERATORS)))


def model_part_colours(model: Layer) -> dict[str, str]:
    """By the name of a part, such as ``backbone``. The model's own is ``""``."""
    return dict(zip((part.name for part in model.children), cycle(_OPERATORS))) | {"": _GREYS[0]}


def other_part_colours(names: Sequence[str]) -> dict[str, str]:
    return dict(zip((name for name in names if name not in PARTS), cycle(_GREYS))) | PARTS

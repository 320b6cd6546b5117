"""The time and memory of a model's modules over a run, and the page's tree of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mmext.visualization.html.cells import Cell, mebibytes, number, share

from ..layer_tree import OUTSIDE, Layer, roll_up
from .lines import Record, train_iteration
from .noise import Mean, Noise
from .tables import compared
from .timing import Work


class Layers:
    """Sums of one phase of ``layer_profile.jsonl``. Means are over ranks too.

    Attributes:
        iterations: How many were sampled, counting each rank's.
    """

    def __init__(self) -> None:
        self.iterations = 0
        self._types: dict[str, str | None] = {}
        self._work: defaultdict[tuple[str, str], Work] = defaultdict(Work)
        self._saved: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._noise = Noise()
        self._ranks: set[int] = set()
        self._position: tuple[int, int, int] | None = None
        self._open: list[Record] = []

    def add(self, record: Record, rank: int) -> None:
        position = train_iteration(record), record["iter"], rank
        if position != self._position:
            self.finish()
            self._position = position
            self._ranks.add(rank)
            self.iterations += 1
        place = record["layer"], record["direction"]
        self._types[record["layer"]] = record.get("type")
        self._work[place].add_record(record)
        self._saved[place] += record.get("saved_bytes") or 0
        self._open.append(record)

    def finish(self) -> None:
        """Close the iteration whose layers were being added."""
        self._noise.add({layer.name: layer.ms for layer in roll_up(self._open).walk()})
        self._open.clear()

    def means(self) -> dict[tuple[str, str], Work]:
        """The mean work of each layer and direction, without its children's, slowest first."""
        means = {place: Work() for place in self._work}
        for place, work in means.items():
            work.add(self._work[place], 1 / self.iterations)
        return dict(sorted(means.items(), key=lambda item: -item[1].ms))

    def model(self) -> Layer:
        """The tree of a mean iteration."""
        return roll_up(
            {
                **{"layer": layer, "direction": direction, "type": self._types[layer]},
                **{"ms": work.ms, "flops": work.flops},
                "saved_bytes": self._saved[layer, direction] / self.iterations,
            }
            for (layer, direction), work in self.means().items()
        )

    def mean(self, layer: Layer) -> Mean:
        """The time of one of :meth:`model`'s layers, with its error."""
        return Mean(layer.ms, self._noise.error(layer.name, self.iterations, len(self._ranks)))


class Branch(NamedTuple):
    """A row of the tree. ``bars`` are shares of the step, each with its colour."""

    name: str
    type: str
    bars: list[tuple[float, str]]
    cells: list[Cell]
    children: Sequence["Branch"] = ()
    open: bool = False


class Tree(NamedTuple):
    """The model's parts as rows that open, under the headings of their cells."""

    header: list[str]
    branches: list[Branch]


def tree_of_one(model: Layer, palette: Mapping[str, str]) -> Tree:
    """The slowest part is open, and so on down while the slowest child has a tenth of the step."""

    def branch(layer: Layer, opened: bool) -> Branch:
        colour = palette[layer.name.partition(".")[0]]
        times = layer.forward_ms, layer.backward_ms
        fills = colour, f"{colour}80"
        bars = [(ms / (model.ms or 1), fill) for ms, fill in zip(times, fills, strict=True)]
        cells = [
            *(number(ms or None) for ms in times),
            share(layer.ms, model.ms),
            number(layer.flops / layer.ms / 1e6 if layer.flops and layer.ms else None),
            mebibytes(layer.saved_bytes),
        ]
        children = [
            branch(child, opened and not index and child.ms > model.ms / 10)
            for index, child in enumerate(layer.children)
        ]
        return Branch(layer.name or OUTSIDE, layer.type, bars, cells, children, opened)

    own = Layer(
        "",
        forward_ms=max(model.forward_ms - sum(part.forward_ms for part in model.children), 0),
        backward_ms=max(model.backward_ms - sum(part.backward_ms for part in model.children), 0),
        saved_bytes=model.own_saved_bytes,
    )
    parts = [*model.children, *([own] if model.own_ms else [])]
    header = ["Forward, ms", "Backward, ms", "Of the step", "GFLOP/s", "Kept, MiB"]
    return Tree(header, [branch(part, not index) for index, part in enumerate(parts)])


def tree_of_two(runs: Sequence[Layers], colours: Sequence[str]) -> Tree:
    """The layers of either run. A row is open if something in it differs beyond the noise."""
    found = [{layer.name: layer for layer in run.model().walk()} for run in runs]
    longest = max(layers[""].ms for layers in found) or 1

    def branch(name: str) -> Branch:
        pair = [layers.get(name) for layers in found]
        present = [layer for layer in pair if layer is not None]
        names = dict.fromkeys(child.name for layer in present for child in layer.children)
        children = [branch(child) for child in names]
        bars = [(one.ms / longest if one else 0, c) for one, c in zip(pair, colours, strict=True)]
        means = [run.mean(one) if one else None for one, run in zip(pair, runs, strict=True)]
        cells = compared(*means)
        marked = any(row.cells[-1].style in ("good", "bad") for row in children)
        return Branch(name, present[-1].type, bars, cells, children, marked)

    return Tree(["A, ms", "B, ms", "B / A"], list(branch("").children))

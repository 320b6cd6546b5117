"""The tables of a model's memory, data pipeline, classes and updates."""

from collections.abc import Mapping, Sequence

from mmext.visualization.html.cells import (
    ABSENT,
    Cell,
    Table,
    count,
    error,
    layer_name,
    mebibytes,
    number,
    share,
)

from ..layer_tree import Layer
from .lines import Record
from .timing import Work

_MEMORY = {
    "saved_bytes": "kept for the backward pass",
    "weight_bytes": "weights",
    "gradient_bytes": "gradients",
    "optimizer_bytes": "optimiser state",
    "resident_bytes": "in use after the step",
}
_GROUPS = {
    "objects": ("Objects", count),
    "ap": ("AP", number),
    "recall": ("Recall", number),
    "positives_per_object": ("Positives per object", number),
}
_MOST_KEEPERS = 6


def memory_table(record: Record) -> Table:
    rows = [[Cell(name), mebibytes(record.get(field))] for field, name in _MEMORY.items()]
    return Table(["Memory", "MiB"], 1, rows, [Cell("peak"), mebibytes(record.get("peak_bytes"))])


def keepers_table(model: Layer) -> Table:
    layers = sorted(model.walk(), key=lambda layer: -layer.own_saved_bytes)[:_MOST_KEEPERS]
    rows = [
        [Cell(layer.label, style="name"), mebibytes(layer.own_saved_bytes)]
        for layer in layers
        if layer.own_saved_bytes
    ]
    return Table(["Layers that keep most", "MiB"], 1, rows)


def transforms_table(transforms: Mapping[tuple[int, str], Work]) -> Table:
    whole = sum(work.ms for work in transforms.values())
    slowest = max(work.ms for work in transforms.values())
    rows = [
        [
            Cell(name, style="limit" if work.ms == slowest else ""),
            count(work.calls),
            number(work.ms / work.calls if work.calls else None),
            share(work.ms, whole),
        ]
        for (_, name), work in sorted(transforms.items())
    ]
    return Table(["Transform", "Timed calls", "ms per call", "Share"], 1, rows)


def groups_table(title: str, groups: Mapping[str, object]) -> Table:
    """A model check's ``classes`` or ``sizes``."""
    figures = {
        name: {key: value for key, value in group.items() if type(value) in (int, float)}
        for name, group in groups.items()
        if isinstance(group, dict)
    }
    fields = [field for field in _GROUPS if any(field in group for group in figures.values())]
    rows = [
        [Cell(name), *(_GROUPS[field][1](group.get(field)) for field in fields)]
        for name, group in figures.items()
    ]
    return Table([title, *(_GROUPS[field][0] for field in fields)], 1, rows)


def updates_table(records: Sequence[Record]) -> Table:
    fields = "grad_norm", "weight_norm", "update_ratio"
    rows = [
        [
            Cell(layer_name(record["layer"]), style="name"),
            *(Cell(ABSENT) if record.get(f) is None else error(record[f]) for f in fields),
        ]
        for record in records
    ]
    return Table(["Layer", "Gradient's norm", "Weights' norm", "Update / weights"], 1, rows)

"""Rolling ``layer_profile.jsonl`` up, from each layer to the parts of the model."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mmext.utils import format_table

# The model's own row: the part of a step that ran in none of its layers.
OUTSIDE = "outside any layer"


@dataclass
class Layer:
    """A module with all that it contains, as means per profiled iteration.

    Attributes:
        name: As in ``named_modules()``, so the model's is empty.
        type: Its class. It is empty for a container that is never called.
        forward_ms: The time of its forward pass.
        backward_ms: That of its backward pass.
        own_ms: The part of both that is not its children's.
        flops: The arithmetic of both passes.
        bytes: What both passes must read and write.
        saved_bytes: What it keeps for the backward pass.
        own_saved_bytes: The part of that which is not its children's.
        children: The slowest first.
    """

    name: str
    type: str = ""
    forward_ms: float = 0.0
    backward_ms: float = 0.0
    own_ms: float = 0.0
    flops: float = 0.0
    bytes: float = 0.0
    saved_bytes: float = 0.0
    own_saved_bytes: float = 0.0
    children: list["Layer"] = field(default_factory=list)

    @property
    def ms(self) -> float:
        return self.forward_ms + self.backward_ms

    @property
    def label(self) -> str:
        """As in ``backbone.conv1 (Conv2d)``."""
        return f"{self.name} ({self.type})" if self.name and self.type else self.name or "the model"

    def walk(self) -> Iterator["Layer"]:
        """This layer and all below it, each before its children."""
        yield self
        for child in self.children:
            yield from child.walk()


def roll_up(records: Iterable[Mapping[str, Any]]) -> Layer:
    """The model as a tree, from the lines of one phase and rank. Its ``ms`` is the mean step."""
    layers = {"": Layer("")}
    iterations = set()

    def lineage(name: str) -> list[Layer]:
        above = lineage(name.rpartition(".")[0]) if name else []
        if name not in layers:
            layers[name] = Layer(name)
            above[-1].children.append(layers[name])
        return [*above, layers[name]]

    for record in records:
        iterations.add((record.get("train_iter"), record.get("iter")))
        ms, saved = record.get("ms") or 0.0, record.get("saved_bytes") or 0
        backward = record.get("direction") == "backward"
        for layer in lineage(record["layer"]):
            layer.forward_ms += 0.0 if backward else ms
            layer.backward_ms += ms if backward else 0.0
            layer.flops += record.get("flops") or 0
            layer.bytes += record.get("bytes") or 0
            layer.saved_bytes += saved
        layer.type = record.get("type") or ""
        layer.own_ms += ms
        layer.own_saved_bytes += saved
    for layer in layers.values():
        for name, value in vars(layer).items():
            if isinstance(value, float):
                setattr(layer, name, value / max(len(iterations), 1))
        layer.children.sort(key=lambda child: -child.ms)
    return layers[""]


def bottleneck(model: Layer, data_ms: float = 0.0) -> str:
    """Name the part of an iteration that takes longest, and the slowest single layer.

    Args:
        model: From :func:`roll_up`.
        data_ms: The mean wait for a batch.
    """
    whole = model.ms + data_ms
    if not whole:
        return "No iteration was timed by layer."
    part = model
    # A child with most of its parent's time says more than the parent does.
    while part.children and part.children[0].ms > (part.ms / 2 if part.name else model.own_ms):
        part = part.children[0]
    name, ms = (part.label, part.ms) if part.name else (f"the work {OUTSIDE}", model.own_ms)
    if data_ms > max([model.own_ms, *(child.ms for child in model.children)]):
        name, ms = "data loading", data_ms
    words = f"The bottleneck is {name}, with {ms / whole:.0%} of the {whole:.1f} ms iteration."
    slowest = max(list(model.walk())[1:], key=lambda layer: layer.own_ms, default=None)
    if slowest is None:
        return words
    words += f" The slowest single layer is {slowest.label}, with {slowest.own_ms / whole:.1%}"
    if slowest.children or not slowest.backward_ms:
        return f"{words}."
    return f"{words}: {slowest.forward_ms:.1f} ms forward and {slowest.backward_ms:.1f} backward."


def layer_table(model: Layer, least_share: float = 0.03) -> str:
    """The model's parts, and the layers below with ``least_share`` of its time or kept bytes."""

    def row(name: str, layer: Layer) -> list[str]:
        times = [f"{layer.forward_ms:.2f}", f"{layer.backward_ms:.2f}"]
        rate = f"{layer.flops / layer.ms / 1e6:.1f}" if layer.flops and layer.ms else ""
        share = f"{layer.ms / model.ms:.1%}" if model.ms else ""
        return [name, layer.type, *times, share, rate, f"{layer.saved_bytes / 2**20:.1f}"]

    def below(parent: Layer, indent: str) -> Iterator[list[str]]:
        for layer in parent.children:
            large = layer.saved_bytes > least_share * model.saved_bytes
            if parent is model or large or layer.ms > least_share * model.ms:
                yield row(indent + layer.name, layer)
                yield from below(layer, indent + "  ")

    own = Layer(
        "",
        forward_ms=max(model.forward_ms - sum(part.forward_ms for part in model.children), 0),
        backward_ms=max(model.backward_ms - sum(part.backward_ms for part in model.children), 0),
        saved_bytes=model.own_saved_bytes,
    )
    header = ["layer", "type", "forward ms", "backward ms", "share", "GFLOP/s", "kept MiB"]
    rows = [*below(model, ""), row(OUTSIDE, own), row("whole step", model)]
    return format_table(header, rows, labels=2)

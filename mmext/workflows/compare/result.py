"""What a comparison found, its verdict and its text."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from mmext.utils.tables import format_table

# A gradient is a sum of terms that largely cancel.
GRADIENT_FACTOR = 5
_LISTED = 10


@dataclass
class LayerError:
    """A layer's own relative errors, the greatest of all its calls. ``None`` is not measured."""

    output: float | None = None
    gradient: float | None = None


class Jump(NamedTuple):
    """An error past its threshold. ``what`` says in which of the layer's tensors."""

    layer: str
    what: str
    error: float
    limit: float = math.inf


@dataclass
class Choice:
    """How many of an assigner's matches, or of a head's proposals, differ."""

    changed: int = 0
    total: int = 0
    changed_on_same_inputs: int = 0
    allowed_share: float = 0.0

    @property
    def at_fault(self) -> bool:
        return self.changed_on_same_inputs > self.allowed_share * self.total


@dataclass
class CompareResult:
    """What :func:`compare` found. ``print`` shows it.

    Attributes:
        setups: A description of each side.
        threshold: The greatest error that passes. Gradients' limits follow from it.
        losses: For each batch and loss, its value on each side. A side that lacks it has 0.
        layers: By name and in the order of the forward pass, each layer's own relative error in
            ``output`` and ``gradient``.
        jump: The ``layer``, ``what``, ``error`` and ``limit`` of the first error past its limit,
            in the forward pass or else in the backward pass. ``None`` if there is none.
        choices: For each assigner and each head's proposals, how many were ``changed`` of the
            ``total``, how many were ``changed_on_same_inputs``, and whether it is ``at_fault``.
        loss_error: The greatest difference of a loss over the total loss, among the batches in
            which both sides made the same choices.
        gradient_error: Likewise, the greatest relative error of the whole model's gradient.
    """

    setups: tuple[str, str]
    threshold: float
    losses: list[dict[str, tuple[float, float]]] = field(default_factory=list)
    layers: dict[str, LayerError] = field(default_factory=dict)
    jump: Jump | None = None
    choices: dict[str, Choice] = field(default_factory=dict)
    loss_error: float = 0.0
    gradient_error: float = 0.0

    @property
    def passed(self) -> bool:
        """Whether the set-ups differ by no more than rounding."""
        return not self._faults()

    def describe(self, *, all_layers: bool = False) -> str:
        """Lay the findings out.

        Args:
            all_layers: List every layer, and not only the ten with the greatest errors.

        Returns:
            The losses, the layers, the choices and the verdict.
        """
        parts = [f"A: {self.setups[0]}\nB: {self.setups[1]}", self._loss_table()]
        parts.append(self._layer_table(all_layers))
        if self.choices:
            header = ["choice", "total", "changed", "changed on A's inputs"]
            rows = [
                [name, str(one.total), str(one.changed), str(one.changed_on_same_inputs)]
                for name, one in self.choices.items()
            ]
            parts.append(format_table(header, rows, labels=1))
        return "\n\n".join([*parts, "\n".join(self._faults() or self._agreement())])

    def __str__(self) -> str:
        return self.describe()

    def _loss_table(self) -> str:
        rows = [
            [str(batch), name, f"{a:.7g}", f"{b:.7g}", f"{b - a:.1e}"]
            for batch, losses in enumerate(self.losses, 1)
            for name, (a, b) in losses.items()
        ]
        return format_table(["batch", "loss", "A", "B", "B - A"], rows, labels=2)

    def _layer_table(self, everything: bool) -> str:
        def size(name: str) -> float:
            one = self.layers[name]
            return max(one.output or 0, (one.gradient or 0) / GRADIENT_FACTOR)

        worst = sorted(self.layers, key=size, reverse=True)[: None if everything else _LISTED]
        rows = [
            [name, *("-" if e is None else f"{e:.1e}" for e in (one.output, one.gradient))]
            for name, one in self.layers.items()
            if name in worst or (self.jump and name == self.jump.layer)
        ]
        title = f"Each layer's own relative error ({len(rows)} of {len(self.layers)} layers):"
        return f"{title}\n{format_table(['layer', 'output', 'gradient'], rows, labels=1)}"

    def _faults(self) -> list[str]:
        faults = [
            f"Changed {'proposals' if name.endswith('.proposals') else 'assignment'}: {name} "
            f"differs in {one.changed_on_same_inputs} of {one.total} on the same inputs, which "
            "is not rounding."
            for name, one in self.choices.items()
            if one.at_fault
        ]
        if self.jump:
            layer, what, error, limit = self.jump
            faults.append(
                f"The error first jumps at {layer}: {error:.1e} in {what}. "
                f"The limit is {limit:.2g}."
            )
        for name, side in (("A", 0), ("B", 1)):
            if not all(math.isfinite(losses["loss"][side]) for losses in self.losses):
                faults.append(f"The loss of {name} is not finite.")
        if not faults and self.loss_error > self.threshold:
            faults.append(
                f"No one layer is at fault, but the losses differ by {self.loss_error:.1e} of the "
                f"total, where {self.threshold:g} passes."
            )
        # Rounding by e flips a share e of the ReLUs, which moves the gradient by the root of e.
        limit = GRADIENT_FACTOR * math.sqrt(self.threshold)
        if not faults and self.gradient_error > limit:
            faults.append(
                f"No one layer is at fault, but the whole gradient differs by "
                f"{self.gradient_error:.1e}, where {limit:.2g} passes."
            )
        return faults

    def _agreement(self) -> list[str]:
        lines = [f"The set-ups agree, at a threshold of {self.threshold:g}."]
        if tipped := [name for name, one in self.choices.items() if one.changed]:
            lines.append(f"Rounding tipped choices of {', '.join(tipped)}, which moves the losses.")
        return lines

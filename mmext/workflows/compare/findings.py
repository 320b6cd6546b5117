"""Turning the steps of both set-ups into a result."""

import math
from collections.abc import Iterator

import torch

from .decisions import count_changes
from .result import GRADIENT_FACTOR, Choice, CompareResult, Jump, LayerError
from .setups import Arithmetic, Step
from .taps import Tape, relative_error

# The share of choices that other arithmetic may make differently, from exact ties.
_TIES = 0.1
_KINK_FACTOR = 2.5


def add_losses(result: CompareResult, first: Step, second: Step) -> None:
    """Add a batch that each side ran by itself."""
    names = {**first.losses, **second.losses}
    losses = {name: (first.losses.get(name, 0), second.losses.get(name, 0)) for name in names}
    result.losses.append(losses)
    changes = count_changes(first.calls, second.calls)
    for name, (changed, total) in changes.items():
        choice = result.choices.setdefault(name, Choice())
        choice.changed += changed
        choice.total += total
    size = max(map(abs, losses["loss"]))
    if size and not any(changed for changed, _ in changes.values()):
        result.loss_error = max(result.loss_error, *(abs(a - b) / size for a, b in losses.values()))
        shared = [name for name in first.gradients if name in second.gradients]
        sides = ([torch.zeros(1), *map(s.gradients.__getitem__, shared)] for s in (first, second))
        ours, theirs = map(torch.cat, sides)
        if ours.shape == theirs.shape:
            result.gradient_error = max(result.gradient_error, relative_error(ours, theirs))


def add_layers(
    result: CompareResult,
    steps: tuple[Step, Step],
    tapes: tuple[Tape, Tape],
    sides: tuple[Arithmetic, Arithmetic],
) -> None:
    """Add a batch in which the second side was held to the first's tensors and choices."""
    for name, (changed, _) in count_changes(steps[0].calls, steps[1].calls).items():
        choice = result.choices.setdefault(name, Choice())
        choice.changed_on_same_inputs += changed
        choice.allowed_share = 0 if sides[0] == sides[1] else _TIES
    for found in _errors(steps, tapes):
        column = "gradient" if "gradient" in found.what else "output"
        errors = result.layers.setdefault(found.layer, LayerError())
        setattr(errors, column, max(getattr(errors, column) or 0, found.error))
        limit = result.threshold * (GRADIENT_FACTOR if column == "gradient" else 1)
        weightless = not any(found.layer in step.gradients for step in steps)
        if column == "gradient" and weightless and any(side.is_half for side in sides):
            # Rounding A's input makes ties in a maximum or a sign, and the gradient moves there.
            limit = max(limit, _KINK_FACTOR * math.sqrt(result.threshold))
        if found.error > limit:
            replaces = result.jump and "gradient" in result.jump.what and column == "output"
            if result.jump is None or replaces:
                result.jump = found._replace(limit=limit)


def _errors(steps: tuple[Step, Step], tapes: tuple[Tape, Tape]) -> Iterator[Jump]:
    """Each error with the layer that made it, in the order of the two passes."""
    folded = tapes[0].folded | tapes[1].folded
    for (place, direction), error in tapes[1].errors.items():
        layer, parent = place.layer, place.layer.rpartition(".")[0] or "the model"
        if place.role == "input" and direction == "forward":
            # No module made this tensor: it would have been put right.
            yield Jump(parent, f"what is computed before {layer}", error)
        elif place.role == "input":
            yield Jump(layer, "the gradient of its input", error)
        elif direction == "backward":
            yield Jump(parent, f"the gradient of what is computed after {layer}", error)
        elif layer in folded:
            yield Jump(folded[layer], f"its output, with {layer} folded in", error)
        else:
            yield Jump(layer, "its output", error)
    first, second = (step.gradients for step in steps)
    for layer in reversed({**first, **second}):
        # A layer that is frozen on one side is wholly off.
        alike = layer in first and layer in second and first[layer].shape == second[layer].shape
        error = relative_error(first[layer], second[layer]) if alike else 1.0
        yield Jump(layer or "the model", "the gradient of its weights", error)

"""Applying the measures to a model, and keeping those that leave its results as they were."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

from mmengine.dist import all_gather_object
from mmengine.logging import print_log
from torch import nn

from mmext.models.tracing import is_traced, is_transformed
from mmext.utils import UserError

from ..dist import unwrapped
from . import check
from .layers import LAYER_MEASURES
from .measure import Edits, Measure

MEASURES: tuple[Measure, ...] = (*LAYER_MEASURES,)

_ATTRIBUTE = "_mmext_acceleration"
# What a detector's forward() chooses from. Programs also call them directly.
_DETECTOR_METHODS = ("loss", "predict", "_forward")


class ModelAcceleration:
    """What :func:`accelerate_model` did to a model. A copy of the model has its own.

    Attributes:
        applied: The measures in force, each with the number of places that it changed.
        left_out: The measures that failed a check, each with the reason.
    """

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        self.applied: dict[str, int] = {}
        self.left_out: dict[str, str] = {}
        self._model, self._names = model, list(names)
        self._edits = Edits()
        self._checked: set[tuple[str, bool, str]] = set()
        self._install()

    def undo(self) -> None:
        """Make the model what it was. A second call does nothing."""
        self._edits.undo()
        self.applied = {}

    def _apply(self, names: Sequence[str]) -> None:
        self.undo()
        device = _device_type(self._model)
        for measure in MEASURES:
            wanted = measure.name in names and device in measure.devices
            if wanted and (places := measure.apply(self._model, self._edits)):
                self.applied[measure.name] = places

    def _install(self) -> None:
        """Apply the measures that have not failed, and have each kind of call checked once."""
        model = self._model
        self._apply([name for name in self._names if name not in self.left_out])
        self._edits.set(model, _ATTRIBUTE, self)
        is_detector = all(callable(getattr(type(model), name, None)) for name in _DETECTOR_METHODS)
        for method in _DETECTOR_METHODS if is_detector else ["forward"]:
            self._edits.wrap(model, method, functools.partial(_check_first_call, method))

    def _check(self, method: str, args: Any, kwargs: Any) -> None:
        """Leave out the measures that change this call's results."""
        try:
            self._apply(self._names)
            names = list(self.applied)
            self.undo()
            faults = self._faults(names, method, args, kwargs) if names else {}
            self.left_out |= faults
        finally:
            self._install()
        for name, reason in faults.items():
            _log(f"left out {name}, since with it {reason}.", logging.WARNING)
        if self.applied:
            what = "losses and gradients" if self._model.training else "outputs"
            _log(f"one batch gives the untouched model's {what}, up to rounding.")

    def _faults(self, names: list[str], *call: Any) -> dict[str, str]:
        expected = check.record(self._model, *call)

        def fault(chosen: list[str]) -> str | None:
            self._apply(chosen)
            reason = None
            try:
                check.compare(self._model, *call, expected)
            except check.Difference as difference:
                reason = str(difference)
            except Exception as error:  # The untouched model took this very call.
                reason = f"the model raises {type(error).__name__}: {error}"
            # Ranks exchange values in a training pass, so all must make the same passes.
            reasons = all_gather_object(reason) if self._model.training else [reason]
            return next(filter(None, reasons), None)

        faults: dict[str, str] = {}
        if fault(names):
            for count, name in enumerate(names, 1):
                if reason := fault([kept for kept in names[:count] if kept not in faults]):
                    faults[name] = reason
        return faults


def accelerate_model(model: nn.Module, *, skip: Sequence[str] = ()) -> ModelAcceleration:
    """Apply, in place, the measures that make this model faster on its device, and log them.

    The first batch in training and the first in inference also run through the untouched model.
    A measure that changes the results beyond rounding is then left out, with a warning. Parameters,
    buffers and their names stay as they are, so optimisers and checkpoints are not affected.

    Args:
        model: Any module, or a DDP wrapper of one. An earlier acceleration of it is undone.
        skip: Names of measures not to apply.

    Returns:
        An object with ``applied``, ``left_out`` and ``undo()``.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"accelerate_model takes a torch.nn.Module, got {type(model).__name__}.")
    names = [measure.name for measure in MEASURES]
    if isinstance(skip, str) or not set(skip) <= set(names):
        raise UserError(f"accelerate_model: skip must be a list out of {names}, got {skip!r}.")
    model = unwrapped(model)
    if earlier := vars(model).get(_ATTRIBUTE):
        earlier.undo()
    acceleration = ModelAcceleration(model, [name for name in names if name not in skip])
    for name, places in acceleration.applied.items():
        _log(f"applied {name} in {places} {'place' if places == 1 else 'places'}.")
    if not acceleration.applied:
        _log(f"no measure is known to make this model faster on {_device_type(model)}.")
    return acceleration


def _check_first_call(
    name: str, model: nn.Module, method: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if is_traced() or is_transformed():
        return method(*args, **kwargs)
    acceleration = vars(model)[_ATTRIBUTE]
    kind = (name, model.training, _device_type(model))
    if kind in acceleration._checked:
        return method(*args, **kwargs)
    acceleration._check(name, args, kwargs)
    acceleration._checked.add(kind)
    return getattr(model, name)(*args, **kwargs)


def _device_type(model: nn.Module) -> str:
    return next((weight.device.type for weight in model.parameters()), "cpu")


def _log(message: str, level: int = logging.INFO) -> None:
    print_log(f"accelerate_model: {message}", "current", level)

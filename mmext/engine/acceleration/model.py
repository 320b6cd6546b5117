"""Applying the measures to a model, and keeping those that leave its results as they were."""

import copy
import functools
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from mmengine.logging import print_log
from torch import nn

from mmext.models.tracing import is_traced, is_transformed
from mmext.utils import UserError

from ..dist import first_message, unwrapped
from . import check
from .assignment import ASSIGNMENT
from .heads import HEAD_MEASURES
from .layers import LAYER_MEASURES
from .measure import Edits, Measure
from .operators import OPERATOR_MEASURES

MEASURES: tuple[Measure, ...] = (*LAYER_MEASURES, *HEAD_MEASURES, *OPERATOR_MEASURES, ASSIGNMENT)

_ATTRIBUTE = "_mmext_acceleration"
# What a detector's forward() chooses from. Programs also call them directly.
_DETECTOR_METHODS = ("loss", "predict", "_forward")


class _CannotCheck(Exception):
    """The untouched model fails on a copy of the call."""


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
        self._checked: set[tuple[str, bool, bool]] = set()
        self._install()

    def undo(self) -> None:
        """Make the model what it was. A second call does nothing."""
        self._edits.undo()
        self.applied = {}

    def _install(self) -> None:
        """Apply the measures that have not failed, and have each kind of call checked once."""
        self.undo()
        model, self._edits, self._device = self._model, Edits(), _device_type(self._model)
        kept = [name for name in self._names if name not in self.left_out]
        self.applied = _apply(model, kept, self._edits)
        if self.applied:
            self._edits.set(model, _ATTRIBUTE, self)
            for method in _DETECTOR_METHODS if _is_detector(model) else ["forward"]:
                self._edits.wrap(model, method, functools.partial(_check_first_call, self, method))

    def _is_due(self, method: str) -> bool:
        moved = _device_type(self._model) != self._device
        return moved or self._kind(method) not in self._checked

    def _kind(self, method: str) -> tuple[str, bool, bool]:
        return method, self._model.training, self._model.training and torch.is_grad_enabled()

    def _check_ahead(self, batch: Any, training: bool) -> None:
        """Check a detector on a loader's batch before its step, which other hooks may watch."""
        model: Any = self._model
        method = "loss" if training else "predict"
        if self.applied and _is_detector(model) and self._is_due(method):
            with check.without_trace(model):
                data = model.data_preprocessor(copy.deepcopy(batch), training)
            if isinstance(data, dict) and data.keys() == {"inputs", "data_samples"}:
                with suppress(_CannotCheck):  # The step itself will show why.
                    self._check(method, (data["inputs"], data["data_samples"]), {})

    def _check(self, method: str, args: Any, kwargs: Any) -> None:
        """Leave out the measures that change this call's results."""
        if _device_type(self._model) != self._device:
            self._checked.clear()
            self._install()
            _log_measures(self)
        if not self.applied:
            return
        # All ranks try the same measures, whatever each has left out in inference.
        with self._edits.suspended():
            faults = _find_faults(self._model, self._names, method, args, kwargs)
        self._checked.add(self._kind(method))
        faults = {name: reason for name, reason in faults.items() if name not in self.left_out}
        self.left_out |= faults
        for name, reason in faults.items():
            _log(f"left out {name}, since with it {reason}.", logging.WARNING)
        if faults:
            self._install()
        if self.applied:
            what = "losses and gradients" if self._model.training else "outputs"
            _log(f"one batch gives the untouched model's {what}, up to rounding.")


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

    Example:
        >>> acceleration = accelerate_model(model)  # doctest: +SKIP
        >>> results = model.test_step(batch)  # doctest: +SKIP
        >>> acceleration.undo()  # doctest: +SKIP
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"accelerate_model takes a torch.nn.Module, got {type(model).__name__}.")
    names = [measure.name for measure in MEASURES]
    if not isinstance(skip, list | tuple) or any(name not in names for name in skip):
        raise UserError(f"accelerate_model: skip must be a list out of {names}, got {skip!r}.")
    model = unwrapped(model)
    if earlier := vars(model).get(_ATTRIBUTE):
        earlier.undo()
    acceleration = ModelAcceleration(model, [name for name in names if name not in skip])
    _log_measures(acceleration)
    return acceleration


def _check_first_call(
    acceleration: ModelAcceleration,
    name: str,
    model: nn.Module,
    method: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not (is_traced() or is_transformed()) and acceleration._is_due(name):
        reason = None
        try:
            acceleration._check(name, args, kwargs)
        except _CannotCheck as error:
            reason = str(error)
        if reason:
            with acceleration._edits.suspended():  # If the call itself is at fault, this raises.
                result = getattr(model, name)(*args, **kwargs)
            acceleration.left_out |= dict.fromkeys(acceleration.applied, reason)
            acceleration.undo()
            _log(f"left out every measure, since {reason}.", logging.WARNING)
            return result
    return method(*args, **kwargs)


def _apply(model: nn.Module, names: Sequence[str], edits: Edits) -> dict[str, int]:
    """Apply those of these measures that suit the device. Give each one's number of places."""
    device = _device_type(model)
    chosen = [one for one in MEASURES if one.name in names and device in one.devices]
    return {one.name: places for one in chosen if (places := one.apply(model, edits))}


def _find_faults(
    model: nn.Module, names: list[str], method: str, args: Any, kwargs: Any
) -> dict[str, str]:
    """Try all the measures on an untouched model, and if that fails, add them one at a time."""
    try:
        expected = check.record(model, method, args, kwargs)
    except Exception as error:
        raise _CannotCheck(f"a copy of the call raises {error!r}") from error
    applied: dict[str, int] = {}

    def fault(chosen: list[str]) -> str | None:
        edits = Edits()
        try:
            applied.update(_apply(model, chosen, edits))
            reason = check.compare(model, method, args, kwargs, expected)
        except Exception as error:  # The untouched model took this very call.
            reason = f"the model raises {type(error).__name__}: {error}"
        finally:
            edits.undo()
        # Ranks exchange values in a training pass, so all must make the same passes.
        return first_message(reason) if model.training else reason

    faults: dict[str, str] = {}
    if fault(names):
        suspects = list(applied)
        for count, name in enumerate(suspects, 1):
            if reason := fault([kept for kept in suspects[:count] if kept not in faults]):
                faults[name] = reason
    return faults


def _is_detector(model: nn.Module) -> bool:
    return all(callable(getattr(type(model), name, None)) for name in _DETECTOR_METHODS)


def _log_measures(acceleration: ModelAcceleration) -> None:
    for name, places in acceleration.applied.items():
        _log(f"applied {name} in {places} {'place' if places == 1 else 'places'}.")
    if not acceleration.applied:
        _log(f"no measure is known to make this model faster on {acceleration._device}.")


def _device_type(model: nn.Module) -> str:
    return next((weight.device.type for weight in model.parameters()), "cpu")


def _log(message: str, level: int = logging.INFO) -> None:
    print_log(f"accelerate_model: {message}", "current", level)

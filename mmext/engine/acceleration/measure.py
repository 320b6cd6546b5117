"""What a measure is, and the record of its changes by which it is undone."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn


class Edits:
    """Changes to the attributes of objects, which :meth:`undo` takes back.

    The record lives on the model, and is copied and pickled with it. So values must be such as
    pickle can store: classes and functions of a module, and partials of them, but no closures.
    """

    def __init__(self) -> None:
        # An object, a name, the value that was set, and the earlier one as a list of one or none.
        self._changes: list[tuple[Any, str, Any, list[Any]]] = []

    def set(self, target: Any, name: str, value: Any) -> None:
        """Set an attribute, or ``__class__``. A module that is set so is no child of ``target``."""
        self._changes.append((target, name, value, _exchange(target, name, [value])))

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Make a call of this object's method run ``wrapper(target, method, *args, **kwargs)``."""
        method = vars(target).get(name) or functools.partial(_call_inherited, target, name)
        self.set(target, name, functools.partial(_call_wrapper, self, wrapper, target, method))

    def undo(self) -> None:
        """Take the changes back. What others have put over one stays, on a wrapper that is idle."""
        while self._changes:
            target, name, value, earlier = self._changes.pop()
            if _own(target, name).get(name) is value:
                _exchange(target, name, earlier)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Undo the changes for a block. What a hook has since put over them goes and comes too."""
        changes, self._changes = self._changes, []
        in_force = [
            (target, name, _exchange(target, name, earlier))
            for target, name, value, earlier in reversed(changes)
            # A class that came later, such as a parametrisation's, may hold the layer's weight.
            if name != "__class__" or type(target) is value
        ]
        try:
            yield
        finally:
            for change in reversed(in_force):
                _exchange(*change)
            self._changes = changes


def _own(target: Any, name: str) -> dict[str, Any]:
    return {name: type(target)} if name == "__class__" else vars(target)


def _exchange(target: Any, name: str, value: list[Any]) -> list[Any]:
    """Set an object's own attribute, or remove it for an empty list. Give what it was, likewise."""
    own = _own(target, name)
    earlier = [own[name]] if name in own else []
    if value:
        object.__setattr__(target, name, *value)
    else:
        own.pop(name, None)
    return earlier


def _call_wrapper(
    edits: Edits, wrapper: Any, target: Any, method: Any, /, *args: Any, **kwargs: Any
) -> Any:
    # A hook may have kept the wrapper, and go on calling it after it was undone.
    return wrapper(target, method, *args, **kwargs) if edits._changes else method(*args, **kwargs)


# A bound method would be pickled by its name, which then finds the wrapper.
def _call_inherited(target: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(target), name)(target, *args, **kwargs)


@dataclass(frozen=True)
class Measure:
    """One way to make a model faster.

    Attributes:
        name: What the log, and ``accelerate_model``'s ``skip``, call it.
        apply: Changes the model, through the :class:`Edits` alone, and gives the number of places
            that it changed: 0 where it does not apply. It is run several times during a check, so
            it must be quick, and must work without any other measure. Parameters, buffers and
            submodules stay the same objects under the same names. What it installs must look at
            each call's mode, device and dtype, since those may change later.
        devices: The kinds of device on which it was timed and found faster.
    """

    name: str
    apply: Callable[[nn.Module, Edits], int]
    devices: tuple[str, ...] = ("cpu",)

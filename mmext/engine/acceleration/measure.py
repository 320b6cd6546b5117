"""What a measure is, and the record of its changes by which it is undone."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn


class Edits:
    """Changes to the attributes of objects, which :meth:`undo` takes back exactly.

    The record lives on the model, and is copied and pickled with it. So values must be such as
    pickle can store: classes and functions of a module, and partials of them, but no closures.
    """

    def __init__(self) -> None:
        # An object, a name, and the value that it had, as a list of one or none.
        self._earlier: list[tuple[Any, str, list[Any]]] = []

    def set(self, target: Any, name: str, value: Any) -> None:
        """Set an attribute, or ``__class__``. A module that is set so is no child of ``target``."""
        own = {"__class__": type(target), **vars(target)}
        self._earlier.append((target, name, [own[name]] if name in own else []))
        object.__setattr__(target, name, value)

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Make a call of this object's method run ``wrapper(target, method, *args, **kwargs)``."""
        method = vars(target).get(name) or functools.partial(_call_inherited, target, name)
        self.set(target, name, functools.partial(wrapper, target, method))

    def undo(self) -> None:
        while self._earlier:
            target, name, earlier = self._earlier.pop()
            if earlier:
                object.__setattr__(target, name, *earlier)
            else:
                vars(target).pop(name, None)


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

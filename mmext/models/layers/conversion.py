"""Replacing a built layer by one of a subclass."""

import weakref
from typing import TypeVar

from torch import nn

Layer = TypeVar("Layer", bound=nn.Module)


def convert_layer(layer: nn.Module, subclass: type[Layer]) -> Layer:
    """Build a module to take ``layer``'s place, on the same parameters, buffers and hooks.

    It is built from the layer's state, as when it is unpickled. A constructor would draw random
    weights, and so change those of every later layer.

    Args:
        layer: It keeps its type, and shares its state with the result.
        subclass: A subclass of its type that needs no further state.
    """
    converted = subclass.__new__(subclass)
    converted.__setstate__(layer.__getstate__())
    # These hooks hold their module weakly, and would fail once `layer` is freed.
    for hook in converted._load_state_dict_pre_hooks.values():
        if getattr(hook, "with_module", False):
            hook.module = weakref.ref(converted)  # type: ignore[attr-defined]
    return converted

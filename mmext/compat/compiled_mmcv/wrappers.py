"""Wrapping the functions of a compiled ``mmcv._ext``, and restoring them.

``mmcv.ops`` looks a function up on that module at each call, so wrapping it there reaches every
caller, whenever and under whatever name it imported the operator.
"""

import importlib
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ..patching import patch

Function = Callable[..., Any]
# Takes a function's name and the function, and returns the one to call in its place.
Wrapper = Callable[[str, Function], Function]

# The operators whose name in mmcv.ops differs from that in the extension.
_OPERATORS = {
    "deform_conv": "deform_conv2d",
    "diff_iou_rotated_sort_vertices": "diff_iou_rotated_2d",
    "modulated_deform_conv": "modulated_deform_conv2d",
    "softnms": "soft_nms",
}

_lock = threading.Lock()
_wrappers: list[tuple[bool, str, Wrapper]] = []
_patches = ExitStack()
# MMCV's functions, by the outermost wrappers that stand in their places.
_originals: dict[Function, Function] = {}


def compiled_extension(*, load: bool) -> ModuleType | None:
    """``mmcv._ext`` if it is MMCV's own. Without ``load``, only if it is already imported."""
    module = sys.modules.get("mmcv._ext")
    if module is None and load:
        try:
            module = importlib.import_module("mmcv._ext")
        except ModuleNotFoundError as error:
            if error.name not in ("mmcv", "mmcv._ext"):
                raise
    stands_in = getattr(getattr(module, "__spec__", None), "origin", None) == "mmext"
    return None if stands_in else module


def operator_names(module: ModuleType) -> list[str]:
    """The extension's functions, less those that only report on its build."""
    return [
        name
        for name, value in vars(module).items()
        if callable(value)
        and not isinstance(value, type)
        and not name.startswith(("_", "get_compil"))
    ]


def operator_of(function: str) -> str:
    """The operator that a function belongs to: the same for its forward and backward passes."""
    name = function.split("_backward")[0].removesuffix("_forward")
    return _OPERATORS.get(name, name)


def original_function(module: ModuleType, name: str) -> Function:
    """MMCV's function, beneath any wrappers of mmext's."""
    current = getattr(module, name)
    return _originals.get(current, current)


def add_wrapper(key: str, wrapper: Wrapper, *, outermost: bool) -> None:
    """Wrap every function. Wrappers may come and go in any order; one added twice wraps once.

    Args:
        key: The row of the table of patches.
        wrapper: Called with each function's name, and the function.
        outermost: Whether it gets a call before the wrappers that are not.
    """
    with _lock:
        _wrappers.append((outermost, key, wrapper))
        _rewrap()


def remove_wrapper(wrapper: Wrapper) -> None:
    """Undo one :func:`add_wrapper`."""
    with _lock:
        del _wrappers[[other for *_, other in _wrappers].index(wrapper)]
        _rewrap()


def _rewrap() -> None:
    _patches.close()
    _originals.clear()
    module = compiled_extension(load=False)
    if module is None:
        return
    originals = wrapped = {name: getattr(module, name) for name in operator_names(module)}
    for _, key, wrapper in sorted(dict.fromkeys(_wrappers), key=lambda entry: entry[0]):
        wrapped = {name: wrapper(name, function) for name, function in wrapped.items()}
        _patches.push(patch(key, module, **wrapped))
    _originals.update(zip(wrapped.values(), originals.values(), strict=True))

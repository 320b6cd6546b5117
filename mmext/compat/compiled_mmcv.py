"""Covering the functions of a compiled ``mmcv._ext``, and giving them back.

``mmcv.ops`` looks a function up on that module at each call, so covering it there reaches every
caller, whenever and under whatever name it imported the operator.
"""

import importlib
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

Function = Callable[..., Any]
# Given a function's name and what is to lie beneath, the function to call in its place.
Cover = Callable[[str, Function], Function]

# Where mmcv.ops does not call an operator as the extension does.
_OPERATORS = {
    "deform_conv": "deform_conv2d",
    "diff_iou_rotated_sort_vertices": "diff_iou_rotated_2d",
    "modulated_deform_conv": "modulated_deform_conv2d",
    "softnms": "soft_nms",
}

_lock = threading.Lock()
_covers: list[tuple[bool, Cover]] = []
# By name: the module, its own function, and the one that is there now.
_covered: dict[str, tuple[ModuleType, Function, Function]] = {}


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


def own_function(module: ModuleType, name: str) -> Function:
    """MMCV's function, whatever covers it."""
    current = getattr(module, name)
    _, own, top = _covered.get(name, (None, current, current))
    return own if current is top else current


def add_cover(cover: Cover, *, on_top: bool) -> None:
    """Cover every function. Covers may come and go in any order, and one may be added twice."""
    with _lock:
        _covers.append((on_top, cover))
        _lay_covers()


def remove_cover(cover: Cover) -> None:
    """Undo one :func:`add_cover`."""
    with _lock:
        del _covers[[other for _, other in _covers].index(cover)]
        _lay_covers()


def _lay_covers() -> None:
    for name, (owner, own, top) in _covered.items():
        if getattr(owner, name, None) is top:  # Else another library has taken the place since.
            setattr(owner, name, own)
    _covered.clear()
    module = compiled_extension(load=False)
    if module is None or not _covers:
        return
    covers = sorted(dict.fromkeys(_covers), key=lambda entry: entry[0])
    for name in operator_names(module):
        own = top = getattr(module, name)
        for _, cover in covers:
            top = cover(name, top)
        _covered[name] = (module, own, top)
        setattr(module, name, top)

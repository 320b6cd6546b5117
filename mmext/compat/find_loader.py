"""``pkgutil.find_loader``, which Python 3.14 dropped and every MMEngine runner calls.

Only its callers get it, so that other packages still see the standard library as it is.
"""

import importlib.util
import pkgutil
from types import ModuleType, SimpleNamespace

_CALLERS = ("mmengine.utils.dl_utils.misc", "mmcv.utils.ext_loader")
# The callers only compare the result with None.
_STAND_IN = SimpleNamespace(find_loader=importlib.util.find_spec)
_supplied: set[ModuleType] = set()


def supply_find_loader() -> bool:
    """Give the function to MMEngine and MMCV if Python lacks it, and return whether any took it."""
    if hasattr(pkgutil, "find_loader"):
        return False
    for name in _CALLERS:
        if importlib.util.find_spec(name.partition(".")[0]):
            caller = importlib.import_module(name)
            if hasattr(caller, "pkgutil"):  # A fork may do without it.
                vars(caller)["pkgutil"] = _STAND_IN
                _supplied.add(caller)
    return bool(_supplied)


def withdraw_find_loader() -> None:
    """Undo :func:`supply_find_loader`."""
    while _supplied:
        vars(_supplied.pop())["pkgutil"] = pkgutil

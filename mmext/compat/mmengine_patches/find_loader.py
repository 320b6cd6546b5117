"""``pkgutil.find_loader``, which Python 3.14 dropped and every MMEngine runner calls.

Only its callers get it, so that other packages still see the standard library as it is.
"""

import importlib.util
import pkgutil
from types import SimpleNamespace

from ..patching import apply_patch

_CALLERS = ("mmengine.utils.dl_utils.misc", "mmcv.utils.ext_loader")
# The callers only compare the result with None.
_STAND_IN = SimpleNamespace(find_loader=importlib.util.find_spec)


def patch_find_loader() -> bool:
    """Give the function to MMEngine and MMCV if Python lacks it, and return whether any took it."""
    if hasattr(pkgutil, "find_loader"):
        return False
    installed = (name for name in _CALLERS if importlib.util.find_spec(name.partition(".")[0]))
    # A fork may do without pkgutil.
    callers = [one for one in map(importlib.import_module, installed) if hasattr(one, "pkgutil")]
    for caller in callers:
        apply_patch("find_loader", caller, pkgutil=_STAND_IN)
    return bool(callers)

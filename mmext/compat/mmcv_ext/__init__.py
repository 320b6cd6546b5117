"""The functions of ``mmcv._ext``, on mmext's kernels.

Names, argument order and keywords are those that ``mmcv.ops`` uses. MMCV passes in the tensors that
receive the results, and its Python supplies the autograd formulas.
"""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from . import composed, direct, sort_vertices, sync_bn  # noqa: F401 - They fill FUNCTIONS.
from .supply import FUNCTIONS


def look_up(name: str) -> Callable[..., Any]:
    """Serve as the stand-in module's ``__getattr__``."""
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    if name not in _names_in_mmcv_ops():
        raise AttributeError(f"module 'mmcv._ext' has no attribute {name!r}")

    def missing(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"mmcv._ext.{name} is not among the operators that mmext supplies for mmcv-lite. "
            "To use it, replace mmcv-lite with a compiled MMCV: "
            "pip uninstall mmcv-lite, then pip install --no-build-isolation 'mmcv>=2.1,<2.2'."
        )

    return missing


@functools.cache
def _names_in_mmcv_ops() -> frozenset[str]:
    """What the installed ``mmcv.ops`` asks ``load_ext`` for, read from its source."""
    import mmcv  # Not above: the hooks import this package, and need no MMCV.

    sources = (path.read_text("utf-8") for path in Path(mmcv.__path__[0], "ops").glob("*.py"))
    calls = (call for text in sources for call in re.findall(r"load_ext\(([^)]*)\)", text))
    return frozenset(name for call in calls for name in re.findall(r"['\"]([a-z]\w*)['\"]", call))

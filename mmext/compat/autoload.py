"""Makes ``mmcv._ext`` importable where MMCV was installed without its compiled extension.

``mmext-autoload.pth`` calls :func:`install_mmcv_ext` when Python starts, because
``custom_imports`` comes too late for MMDetection's own scripts and for spawned workers.
``MMEXT_NO_AUTOLOAD=1`` turns that off. Every Python program in the environment pays for this
module's imports, so it has none that the interpreter has not already loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

MEND_VARIABLE = "MMEXT_MEND"


class _StandInFinder:
    """Last on ``sys.meta_path``, so it is asked only when there is no real ``mmcv._ext``."""

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name != "mmcv._ext":
            return None
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, self, origin="mmext")  # type: ignore[arg-type]

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        from . import mmcv_ext
        from .mmengine_gaps import close_gaps

        vars(module)["__getattr__"] = mmcv_ext.look_up
        # MMDetection's own scripts come by here before they read a config or a checkpoint.
        close_gaps()


_FINDER = _StandInFinder()


def install_mmcv_ext() -> None:
    """Supply ``mmcv._ext`` if it is missing. A full MMCV is left alone. Safe to call twice.

    Under ``MMEXT_MEND=1``, which :func:`mmext.compat.mend` sets for child processes, the mends are
    put in place too.
    """
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
    if os.environ.get(MEND_VARIABLE) == "1":
        from .mending import install_mends

        install_mends()


def uninstall_mmcv_ext() -> None:
    """Undo :func:`install_mmcv_ext`. Modules that already imported the stand-in keep it."""
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    if getattr(sys.modules.get("mmcv._ext"), "__loader__", None) is _FINDER:
        del sys.modules["mmcv._ext"]
        vars(sys.modules["mmcv"]).pop("_ext", None)

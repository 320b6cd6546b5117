"""Makes ``mmcv._ext`` importable where MMCV was installed without its compiled extension.

``mmext-autoload.pth`` has :func:`install_mmcv_ext` called just before a program first imports one
of OpenMMLab's packages, because ``custom_imports`` comes too late for MMDetection's own scripts and
for spawned workers. ``MMEXT_NO_AUTOLOAD=1`` turns that off.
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

        vars(module)["__getattr__"] = mmcv_ext.look_up


class _MMDetectionFinder:
    """First on ``sys.meta_path``. Over mmcv-lite, MMDetection is mended with no import line."""

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name != "mmdet":
            return None
        from .mending import find_mmdet_over_mmcv_lite

        return find_mmdet_over_mmcv_lite()


_FINDER = _StandInFinder()
_MMDET_FINDER = _MMDetectionFinder()


def install_mmcv_ext() -> None:
    """Supply ``mmcv._ext`` if it is missing. A full MMCV is left alone. Safe to call twice.

    Over mmcv-lite, MMDetection is mended when it is imported. ``MMEXT_MEND=1`` puts all of
    :func:`mmext.compat.mend` in place, over any MMCV.
    """
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
        sys.meta_path.insert(0, _MMDET_FINDER)
    if os.environ.get(MEND_VARIABLE) in ("1", "quiet"):
        from .mending import install_mends

        install_mends()


def uninstall_mmcv_ext() -> None:
    """Undo :func:`install_mmcv_ext`. Modules that already imported the stand-in keep it."""
    # The start-up's finder would install it again.
    waiting = [finder for finder in sys.meta_path if type(finder).__module__ == "_mmext_autoload"]
    for finder in (_FINDER, _MMDET_FINDER, *waiting):
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)
    if getattr(sys.modules.get("mmcv._ext"), "__loader__", None) is _FINDER:
        del sys.modules["mmcv._ext"]
        vars(sys.modules["mmcv"]).pop("_ext", None)

"""Turning on and off the patches that let OpenMMLab's packages import and run.

``mmext-autoload.pth`` has :func:`install_mmcv_ext` called just before a program first imports one
of those packages, because ``custom_imports`` comes too late for MMDetection's own scripts and for
spawned workers. So this module imports none of them until it must.
"""

import logging
import os
import sys
from collections.abc import Iterable

from . import import_hooks
from .releases import LITE, check_version, require_installed

_VARIABLE = "MMEXT_MEND"
_logged: set[str] = set()


def install_mmcv_ext() -> None:
    """Supply ``mmcv._ext`` if it is missing. A compiled MMCV is left alone. Safe to call twice.

    Over mmcv-lite, MMCV, MMDetection and MMYOLO are patched as they are imported.
    ``MMEXT_MEND=1`` puts all of :func:`mend` in place, over any MMCV. Python calls this by itself,
    unless ``MMEXT_NO_AUTOLOAD=1`` is set.

    Example:
        >>> install_mmcv_ext()
        >>> from mmcv.ops import nms
    """
    _stand_in.install()
    _sources.update(_sources.modules, over_mmcv_lite=True)
    if os.environ.get(_VARIABLE) in ("1", "quiet"):
        _sources.update(import_hooks.MODULES, over_mmcv_lite=True)


def uninstall_mmcv_ext() -> None:
    """Undo :func:`install_mmcv_ext`. Modules that already imported the stand-in keep it."""
    # The .pth file's finder would install it again.
    sys.meta_path[:] = [one for one in sys.meta_path if type(one).__module__ != "_mmext_autoload"]
    _stand_in.uninstall()
    _sources.update(_sources.modules, over_mmcv_lite=False)


def mend() -> list[str]:
    """Let MMDetection 3.3 and MMRotate 1.x run on today's Python, torch and MMCV.

    Call it before importing either. It also supplies a missing ``mmcv._ext``, and holds for the
    Python processes that this one starts. It logs one line; a second call changes nothing.

    Returns:
        What is patched in the installed packages, a phrase for each patch.

    Example:
        >>> patched = mend()  # doctest: +SKIP
        >>> import mmrotate.models  # doctest: +SKIP
    """
    from .mmengine_patches.defaults import patch_mmengine

    os.environ[_VARIABLE] = "quiet"
    install_mends()
    needed = import_hooks.needed_source_patches()
    late = [row for row in needed if row.targets in sys.modules and row not in _sources.applied]
    mended = [row.why for row in needed if row not in late] + patch_mmengine()
    _log_once(_describe(mended), logging.INFO)
    if late:
        _log_once(
            f"mmext cannot mend {'; '.join(row.why for row in late)}. Call "
            f"mmext.compat.mend() before {late[0].targets} is imported.",
            logging.WARNING,
        )
    return mended


def unmend() -> None:
    """Undo :func:`mend`, but for ``mmcv._ext``. Modules that are already imported stay patched."""
    from .mmengine_patches.defaults import unpatch_mmengine

    _sources.update(set(), _sources.over_mmcv_lite)
    os.environ.pop(_VARIABLE, None)
    _logged.clear()
    unpatch_mmengine()


def install_mends() -> None:
    """Patch each module when it is imported, like :func:`mend`, but read and print nothing now."""
    if _sources.modules != import_hooks.MODULES:
        # Spawned workers start from a new interpreter, and learn of it through the variable.
        if os.environ.get(_VARIABLE) != "1":
            os.environ[_VARIABLE] = "quiet"
        install_mmcv_ext()


def import_mmdet() -> None:
    """Import MMDetection for mmext's own use, over mmcv-lite or a compiled MMCV 2.1 or 2.2."""
    require_installed(*LITE)
    install_mmcv_ext()
    _sources.update(_sources.modules | import_hooks.modules_in("mmdet"), over_mmcv_lite=True)
    import mmdet

    check_version("mmdet", mmdet.__version__)


def describe_source_patches() -> str:
    """A log line on the modules that were patched so far, which is empty if there are none."""
    rows = import_hooks.SOURCE_PATCHES.values()
    return _describe(row.why for row in rows if row in _sources.applied)


def _describe(mended: Iterable[str]) -> str:
    listed = "; ".join(mended)
    return listed and f"mmext mended, in memory only: {listed}."


def _log_once(line: str, level: int) -> None:
    from mmengine.logging import print_log

    if line and line not in _logged:
        _logged.add(line)
        print_log(line, "current", level)


def _after_mmdet() -> None:
    """Do what had to wait for MMDetection's import, because it needs MMEngine."""
    from .mmengine_patches.defaults import patch_mmengine

    patch_mmengine()
    setting = os.environ.get(_VARIABLE)
    if setting == "1":
        mend()
    elif setting != "quiet":
        _log_once(describe_source_patches(), logging.INFO)


_stand_in = import_hooks.StandInFinder()
_sources = import_hooks.SourcePatchFinder(_after_mmdet)

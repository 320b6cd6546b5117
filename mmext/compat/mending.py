"""Cures the faults of other packages in memory, as Python imports them.

No file changes, no bytecode is stored, and every package reports its true version. Python's
start-up imports this module under ``MMEXT_MEND=1``, so it imports nothing heavy.
"""

import importlib.util
import logging
import os
import re
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from .autoload import MEND_VARIABLE, install_mmcv_ext
from .patch_table import PATCHES, SourcePatch
from .patching import log_patch
from .releases import mmcv_is_lite

FAULTS = {row: key for key, row in PATCHES.items() if isinstance(row, SourcePatch)}
_IN_MMDET = [fault.targets for fault in FAULTS if fault.targets.split(".")[0] == "mmdet"]
# The modules to mend when they are imported.
_watched: set[str] = set()
_cured: set[SourcePatch] = set()
_told: set[str] = set()


def mend() -> list[str]:
    """Let MMDetection 3.3 and MMRotate 1.x run on today's Python, torch and MMCV.

    Call it before importing either. It also supplies a missing ``mmcv._ext``, and holds for the
    Python processes that this one starts. It logs one line; a second call changes nothing.

    Returns:
        What is mended in the installed packages, a phrase for each fault.
    """
    from .mmengine_gaps import close_gaps

    os.environ[MEND_VARIABLE] = "quiet"
    install_mends()
    present = [fault for fault in FAULTS if _is_in(fault, _installed_source(fault.targets))]
    late = [fault for fault in present if fault.targets in sys.modules and fault not in _cured]
    mended = [fault.why for fault in present if fault not in late] + close_gaps()
    _tell(describe(mended), logging.INFO)
    if late:
        _tell(
            f"mmext cannot mend {'; '.join(fault.why for fault in late)}. Call "
            f"mmext.compat.mend() before {late[0].targets} is imported.",
            logging.WARNING,
        )
    return mended


def unmend() -> None:
    """Undo :func:`mend`, but for ``mmcv._ext``. Modules that are already imported stay mended."""
    from .mmengine_gaps import reopen_gaps

    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    os.environ.pop(MEND_VARIABLE, None)
    _watched.clear()
    _told.clear()
    reopen_gaps()


def install_mends() -> None:
    """Mend each module when it is imported. This reads and logs nothing; see :func:`cured`."""
    if _watch(fault.targets for fault in FAULTS):
        # For spawned workers, which start from a new interpreter.
        if os.environ.get(MEND_VARIABLE) != "1":
            os.environ[MEND_VARIABLE] = "quiet"
        install_mmcv_ext()


def import_mmdet() -> None:
    """Import MMDetection for mmext's own use, over mmcv-lite or a compiled MMCV 2.1 or 2.2."""
    from .releases import LITE, check_version, require_installed

    require_installed(*LITE)
    install_mmcv_ext()
    _watch(_IN_MMDET)
    import mmdet

    check_version("mmdet", mmdet.__version__)


def find_mmdet_over_mmcv_lite() -> ModuleSpec | None:
    """A spec that mends MMDetection, or ``None`` beside a compiled MMCV."""
    if not mmcv_is_lite():
        return None
    _watch(_IN_MMDET)
    return _FINDER.find_spec("mmdet")


def cured() -> list[str]:
    """What has been mended in the modules imported so far."""
    return [fault.why for fault in FAULTS if fault in _cured]


def describe(mended: Iterable[str]) -> str:
    """The log line for these mends, which is empty if there are none."""
    listed = "; ".join(mended)
    return listed and f"mmext mended, in memory only: {listed}."


def _watch(modules: Iterable[str]) -> bool:
    """Mend these modules too, and return whether any is new."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    new = set(modules) - _watched
    _watched.update(new)
    return bool(new)


def _tell(line: str, level: int) -> None:
    from mmengine.logging import print_log

    if line and line not in _told:
        _told.add(line)
        print_log(line, "current", level)


def _is_in(fault: SourcePatch, source: str) -> bool:
    return re.search(fault.pattern, source) is not None and fault.needed()


def _installed_source(module: str) -> str:
    """A module's text, found without importing its package. Empty if it is not installed."""
    package, *parts = module.split(".")
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return ""
    path = Path(spec.origin)
    if parts:
        path = path.parent.joinpath(*parts).with_suffix(".py")
    return importlib.util.decode_source(path.read_bytes()) if path.is_file() else ""


class _MendingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # The base class would read and write bytecode, which unmended programs share.
        source = importlib.util.decode_source(self.get_data(self.path))
        for fault in FAULTS:
            if fault.targets == fullname and _is_in(fault, source):
                source = re.sub(fault.pattern, fault.replacement, source)
                _cured.add(fault)
                log_patch(FAULTS[fault])
        return compile(source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if self.name == "mmdet":
            _finish_start_up()


def _finish_start_up() -> None:
    """Do what had to wait for MMDetection's import, because it needs MMEngine."""
    from .mmengine_gaps import close_gaps

    close_gaps()
    setting = os.environ.get(MEND_VARIABLE)
    if setting == "1":
        mend()
    elif setting != "quiet":
        _tell(describe(cured()), logging.INFO)


class _MendingFinder:
    """First on ``sys.meta_path``. The other finders say where a module is."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _watched:
            return None
        others = (
            finder
            for finder in sys.meta_path
            if hasattr(finder, "find_spec") and not type(finder).__module__.startswith("mmext.")
        )
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.loader = _MendingLoader(name, spec.loader.path)
        return spec


_FINDER = _MendingFinder()

"""The finders on ``sys.meta_path``: one supplies ``mmcv._ext``, and one patches modules' source.

No file changes, no bytecode is stored, and every package reports its true version.
"""

import importlib.util
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from .patch_table import PATCHES, SourcePatch
from .patching import apply_patch, log_patch, undo_patch
from .releases import mmcv_is_lite

SOURCE_PATCHES = {key: row for key, row in PATCHES.items() if isinstance(row, SourcePatch)}
MODULES = {row.targets for row in SOURCE_PATCHES.values()}
# Over mmcv-lite these are patched without a call, since they cannot run there without mmext at all.
_UNASKED = ("mmcv.ops", "mmdet", "mmyolo")


def modules_in(package: str) -> set[str]:
    """Those of :data:`MODULES` that are this package, or lie in it."""
    return {module for module in MODULES if f"{module}.".startswith(f"{package}.")}


class StandInFinder:
    """Last on ``sys.meta_path``, so it is asked only when there is no real ``mmcv._ext``."""

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.append(self)
            log_patch("import_hooks")

    def uninstall(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        undo_patch("lite_attention")
        if getattr(sys.modules.get("mmcv._ext"), "__loader__", None) is self:
            del sys.modules["mmcv._ext"]
            vars(sys.modules["mmcv"]).pop("_ext", None)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "mmcv._ext":
            return None
        return ModuleSpec(name, self, origin="mmext")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        from . import mmcv_ext
        from .deformable_attention import attention_patch

        vars(module)["__getattr__"] = mmcv_ext.look_up
        owner, attributes = attention_patch()
        apply_patch("lite_attention", owner, **attributes)


class SourcePatchFinder:
    """First on ``sys.meta_path`` while it has work. The other finders say where a module is.

    Attributes:
        modules: Those to patch when they are imported.
        over_mmcv_lite: Whether to add those of MMCV, MMDetection and MMYOLO, over mmcv-lite.
        applied: The rows that were applied to the modules imported so far.
        after_mmdet: Called when the patched ``mmdet`` has been imported.
    """

    def __init__(self, after_mmdet: Callable[[], None]) -> None:
        self.modules: set[str] = set()
        self.over_mmcv_lite = False
        self.applied: set[SourcePatch] = set()
        self.after_mmdet = after_mmdet

    def update(self, modules: set[str], over_mmcv_lite: bool) -> None:
        """Set these two attributes, and join or leave ``sys.meta_path`` to suit."""
        self.modules, self.over_mmcv_lite = modules, over_mmcv_lite
        wanted = modules or over_mmcv_lite
        if wanted and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        elif not wanted and self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in _UNASKED and self.over_mmcv_lite and mmcv_is_lite():
            self.modules = self.modules | modules_in(name)
        if name not in self.modules:
            return None
        others = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.loader = _PatchingLoader(name, spec.loader.path, self)
        return spec


class _PatchingLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, finder: SourcePatchFinder) -> None:
        super().__init__(name, path)
        self._finder = finder

    def get_code(self, fullname: str) -> CodeType:
        # The base class would read and write bytecode, which unpatched programs share.
        source = importlib.util.decode_source(self.get_data(self.path))
        for key, row in SOURCE_PATCHES.items():
            if row.targets == fullname and _matches(row, source):
                source = re.sub(row.pattern, row.replacement, source)
                self._finder.applied.add(row)
                log_patch(key)
        return compile(source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if self.name == "mmdet":
            self._finder.after_mmdet()


def needed_source_patches() -> list[SourcePatch]:
    """The rows that the installed packages need, found without importing the modules."""
    return [row for row in SOURCE_PATCHES.values() if _matches(row, _installed_source(row.targets))]


def _matches(row: SourcePatch, source: str) -> bool:
    return re.search(row.pattern, source) is not None and row.needed()


def _installed_source(module: str) -> str:
    package, *parts = module.split(".")
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return ""
    path = Path(spec.origin)
    if parts:
        path = path.parent.joinpath(*parts).with_suffix(".py")
    return importlib.util.decode_source(path.read_bytes()) if path.is_file() else ""

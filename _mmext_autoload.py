"""What ``mmext-autoload.pth`` runs when Python starts: a wait for the first import of OpenMMLab's.

This lies outside the package because a script's folder is not yet on ``sys.path`` then. Importing
``mmext`` would give a script in another checkout the installed copy. Every Python program in the
environment pays for this module's imports, so it has none that the interpreter has not loaded.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

# The packages that mmext.compat supplies or mends.
PACKAGES = ("mmcls", "mmcv", "mmdet", "mmengine", "mmrotate", "mmyolo")


class AutoloadFinder:
    """First on ``sys.meta_path``, until it has called :func:`mmext.compat.install_mmcv_ext`."""

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name == "mmext":
            return self._find_mmext()
        if name not in PACKAGES:
            return None
        from importlib.util import find_spec

        from mmext.compat import install_mmcv_ext

        sys.meta_path.remove(self)
        install_mmcv_ext()
        return find_spec(name)

    def _find_mmext(self) -> "ModuleSpec | None":
        """Pass over a checkout's folder named ``mmext``, which would hide an editable install."""
        others = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        specs = (finder.find_spec("mmext", None) for finder in others)
        return next((spec for spec in specs if spec is not None and spec.origin is not None), None)


def install() -> None:
    """Begin to wait. Python reads a virtual environment's ``.pth`` files twice."""
    if not any(isinstance(finder, AutoloadFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, AutoloadFinder())

"""All that alters another package. :mod:`.patch_table` lists it.

This is imported before those packages are, so it imports none of them.
"""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .compiled_mmcv.acceleration import accelerate, undo_accelerate
    from .mending import install_mmcv_ext, mend, uninstall_mmcv_ext, unmend

__all__ = [
    "accelerate",
    "install_mmcv_ext",
    "mend",
    "undo_accelerate",
    "uninstall_mmcv_ext",
    "unmend",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = ".compiled_mmcv.acceleration" if name.endswith("accelerate") else ".mending"
    return getattr(import_module(module, __name__), name)

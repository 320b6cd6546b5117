"""All that adapts other packages. This is imported before they are, so it imports none of them."""

from .autoload import install_mmcv_ext, uninstall_mmcv_ext

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .acceleration import accelerate, undo_accelerate
    from .mending import mend, unmend

__all__ = [
    "accelerate",
    "install_mmcv_ext",
    "mend",
    "undo_accelerate",
    "uninstall_mmcv_ext",
    "unmend",
]

# Imported at first use.
_MODULES = {
    "accelerate": "acceleration",
    "undo_accelerate": "acceleration",
    "mend": "mending",
    "unmend": "mending",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f".{_MODULES[name]}", __name__), name)

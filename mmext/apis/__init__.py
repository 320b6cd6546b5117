"""The commands, as Python functions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import find_config, load_config
    from .demonstration import DemoResult, demo
    from .hook_order import show_hooks
    from .reporting import report
    from .selfchecking import SelfCheckResult, selfcheck
    from .testing import test
    from .training import train

__all__ = [
    "DemoResult",
    "SelfCheckResult",
    "demo",
    "find_config",
    "load_config",
    "report",
    "selfcheck",
    "show_hooks",
    "test",
    "train",
]

# Imported at first use, so that `mmext --help` does not wait for torch.
_MODULES = {
    "DemoResult": "demonstration",
    "SelfCheckResult": "selfchecking",
    "demo": "demonstration",
    "find_config": "config",
    "load_config": "config",
    "report": "reporting",
    "selfcheck": "selfchecking",
    "show_hooks": "hook_order",
    "test": "testing",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)

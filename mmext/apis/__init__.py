"""The commands, as Python functions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .benchmarking import BenchmarkResult, benchmark
    from .config import find_config, load_config
    from .data_checking import DataReport, check_data
    from .demonstration import DemoResult, demo
    from .detecting import DetectResult, detect
    from .detector import Detector
    from .exporting import ExportResult, export
    from .hook_order import show_hooks
    from .replaying import ReplayResult, replay
    from .reporting import report
    from .selfchecking import SelfCheckResult, selfcheck
    from .splitting import SplitResult, split
    from .testing import test
    from .training import train

__all__ = [
    "BenchmarkResult",
    "DataReport",
    "DemoResult",
    "DetectResult",
    "Detector",
    "ExportResult",
    "ReplayResult",
    "SelfCheckResult",
    "SplitResult",
    "benchmark",
    "check_data",
    "demo",
    "detect",
    "export",
    "find_config",
    "load_config",
    "replay",
    "report",
    "selfcheck",
    "show_hooks",
    "split",
    "test",
    "train",
]

# Imported at first use, so that `mmext --help` does not wait for torch.
_MODULES = {
    "BenchmarkResult": "benchmarking",
    "DataReport": "data_checking",
    "DemoResult": "demonstration",
    "DetectResult": "detecting",
    "Detector": "detector",
    "ExportResult": "exporting",
    "ReplayResult": "replaying",
    "SelfCheckResult": "selfchecking",
    "SplitResult": "splitting",
    "benchmark": "benchmarking",
    "check_data": "data_checking",
    "demo": "demonstration",
    "detect": "detecting",
    "export": "exporting",
    "find_config": "config",
    "load_config": "config",
    "replay": "replaying",
    "report": "reporting",
    "selfcheck": "selfchecking",
    "show_hooks": "hook_order",
    "split": "splitting",
    "test": "testing",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)

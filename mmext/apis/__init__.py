"""The commands, as Python functions."""

from typing import TYPE_CHECKING

from mmext.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from mmext.benchmark import BenchmarkResult, benchmark
    from mmext.data_tools.check.checker import DataReport, check_data
    from mmext.data_tools.split.splitter import SplitResult, split
    from mmext.engine.config import find_config, load_config
    from mmext.export.exporter import ExportResult, export
    from mmext.hooks.op_accuracy.replay import ReplayResult, replay
    from mmext.hooks.report.writing import report
    from mmext.inference.detect import DetectResult, detect
    from mmext.inference.detector import Detector
    from mmext.ops.selfcheck import SelfCheckResult, selfcheck
    from mmext.workflows.demo import DemoResult, demo
    from mmext.workflows.show_hooks import show_hooks
    from mmext.workflows.test import test
    from mmext.workflows.train import train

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
__getattr__ = lazy_exports(
    __name__,
    {
        "BenchmarkResult": "mmext.benchmark",
        "DataReport": "mmext.data_tools.check.checker",
        "DemoResult": "mmext.workflows.demo",
        "DetectResult": "mmext.inference.detect",
        "Detector": "mmext.inference.detector",
        "ExportResult": "mmext.export.exporter",
        "ReplayResult": "mmext.hooks.op_accuracy.replay",
        "SelfCheckResult": "mmext.ops.selfcheck",
        "SplitResult": "mmext.data_tools.split.splitter",
        "benchmark": "mmext.benchmark",
        "check_data": "mmext.data_tools.check.checker",
        "demo": "mmext.workflows.demo",
        "detect": "mmext.inference.detect",
        "export": "mmext.export.exporter",
        "find_config": "mmext.engine.config",
        "load_config": "mmext.engine.config",
        "replay": "mmext.hooks.op_accuracy.replay",
        "report": "mmext.hooks.report.writing",
        "selfcheck": "mmext.ops.selfcheck",
        "show_hooks": "mmext.workflows.show_hooks",
        "split": "mmext.data_tools.split.splitter",
        "test": "mmext.workflows.test",
        "train": "mmext.workflows.train",
    },
)

"""The commands, as Python functions."""

from typing import TYPE_CHECKING

from mmext.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from mmext.benchmark import BenchmarkResult, benchmark
    from mmext.data_tools.check.checker import DataReport, check_data
    from mmext.data_tools.convert.converter import ConvertResult, convert
    from mmext.data_tools.split.splitter import SplitResult, split
    from mmext.engine.config import load_config
    from mmext.export.exporter import ExportResult, export
    from mmext.hooks.op_accuracy.replay import ReplayResult, replay
    from mmext.hooks.report.writing import report
    from mmext.inference.detect import DetectResult, detect
    from mmext.inference.detector import Detector
    from mmext.inference.results import ImageDetections
    from mmext.ops.selfcheck import SelfCheckResult, selfcheck
    from mmext.utils.config_files import find_config
    from mmext.workflows.compare.command import compare
    from mmext.workflows.compare.result import CompareResult
    from mmext.workflows.demo import DemoResult, demo
    from mmext.workflows.show_hooks import show_hooks
    from mmext.workflows.test import test
    from mmext.workflows.train import train

__all__ = [
    "BenchmarkResult",
    "CompareResult",
    "ConvertResult",
    "DataReport",
    "DemoResult",
    "DetectResult",
    "Detector",
    "ExportResult",
    "ImageDetections",
    "ReplayResult",
    "SelfCheckResult",
    "SplitResult",
    "benchmark",
    "check_data",
    "compare",
    "convert",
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
        "mmext.benchmark": ["BenchmarkResult", "benchmark"],
        "mmext.data_tools.check.checker": ["DataReport", "check_data"],
        "mmext.data_tools.convert.converter": ["ConvertResult", "convert"],
        "mmext.data_tools.split.splitter": ["SplitResult", "split"],
        "mmext.engine.config": ["load_config"],
        "mmext.export.exporter": ["ExportResult", "export"],
        "mmext.hooks.op_accuracy.replay": ["ReplayResult", "replay"],
        "mmext.hooks.report.writing": ["report"],
        "mmext.inference.detect": ["DetectResult", "detect"],
        "mmext.inference.detector": ["Detector"],
        "mmext.inference.results": ["ImageDetections"],
        "mmext.ops.selfcheck": ["SelfCheckResult", "selfcheck"],
        "mmext.utils.config_files": ["find_config"],
        "mmext.workflows.compare.command": ["compare"],
        "mmext.workflows.compare.result": ["CompareResult"],
        "mmext.workflows.demo": ["DemoResult", "demo"],
        "mmext.workflows.show_hooks": ["show_hooks"],
        "mmext.workflows.test": ["test"],
        "mmext.workflows.train": ["train"],
    },
)

"""Hooks that time mmext's operators and check their results while a model runs."""

from .op_accuracy import OpAccuracyError, OpAccuracyHook
from .op_profiler import OpProfilerHook

__all__ = ["OpAccuracyError", "OpAccuracyHook", "OpProfilerHook"]

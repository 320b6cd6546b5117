"""Hooks that time mmext's operators and check their results while a model runs."""

from .accelerate import AccelerateHook
from .op_accuracy import OpAccuracyError, OpAccuracyHook
from .op_profiler import OpProfilerHook

__all__ = ["AccelerateHook", "OpAccuracyError", "OpAccuracyHook", "OpProfilerHook"]

"""Hooks that time mmext's operators and check their results while a model runs."""

from .accelerate import AccelerateHook
from .model_accuracy.hook import ModelAccuracyError, ModelAccuracyHook
from .op_accuracy.hook import OpAccuracyError, OpAccuracyHook
from .op_profiler.hook import OpProfilerHook

__all__ = [
    "AccelerateHook",
    "ModelAccuracyError",
    "ModelAccuracyHook",
    "OpAccuracyError",
    "OpAccuracyHook",
    "OpProfilerHook",
]

"""Importing ONNX Runtime and OpenVINO so that neither reports its use to its makers."""

import importlib
import os
import sys
from types import ModuleType

from .patching import log_patch

_REPORTER = "openvino_telemetry"


def import_without_telemetry(name: str) -> ModuleType:
    """Import a module of ``onnxruntime`` or ``openvino``. One that is imported stays as it is."""
    log_patch("telemetry")
    # ONNX Runtime reads this once, when it starts. A user's own choice stands.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # OpenVINO sends an event as it is imported, unless it finds no reporter and takes its own stub.
    reporter = sys.modules.get(_REPORTER)
    sys.modules[_REPORTER] = None  # type: ignore[assignment]
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules[_REPORTER]
        if reporter is not None:
            sys.modules[_REPORTER] = reporter

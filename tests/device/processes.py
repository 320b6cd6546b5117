"""Calling a function in a process of its own, which may then install the stand-in."""

import json
import tempfile
from pathlib import Path

import pytest

from tests.device import standin
from tests.support.forked import forked

_CALL = """
import importlib, json, pathlib, sys
module, name, result, *args = sys.argv[1:]
function = getattr(importlib.import_module(module), name)
pathlib.Path(result).write_text(json.dumps(function(*args)))
"""


def in_own_process(function, *args):
    """Return the result, which must fit JSON. The function gets its arguments as strings."""
    if not standin.SUPPORTED:
        pytest.skip("This torch cannot take a device that is written in Python.")
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        forked("-c", _CALL, function.__module__, function.__name__, result, *args)
        return json.loads(result.read_text())

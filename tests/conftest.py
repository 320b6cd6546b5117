import gc
import importlib.util
import os
import sys

import pytest

# No test, nor an example that it runs, may report to the makers of ONNX Runtime or OpenVINO.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

# The tests of the operators also run where there is only torch.
if importlib.util.find_spec("yapf"):
    import tests.support.formatting  # noqa: F401


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million objects that last, so a search for garbage among them is wasted."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _no_data_folder():
    """Configs would look there for the data that a test has written elsewhere."""
    os.environ.pop("MMEXT_DATA", None)


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """MMEngine collects garbage for each dataset. That need not visit what earlier files left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _no_default_scope():
    """A runner sets the scope for its whole process, where the next file's tests would find it."""
    if scopes := sys.modules.get("mmengine.registry.default_scope"):
        scopes.DefaultScope._instance_dict.clear()


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory):
    from tests.support.tiny import write_tiny_config

    return write_tiny_config(tmp_path_factory.mktemp("tiny"))

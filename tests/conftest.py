import sys

import pytest


@pytest.fixture(scope="module", autouse=True)
def _no_default_scope():
    """A runner sets the scope for its whole process, where the next file's tests would find it."""
    if scopes := sys.modules.get("mmengine.registry.default_scope"):
        scopes.DefaultScope._instance_dict.clear()

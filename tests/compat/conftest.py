"""A compiled MMCV: the installed one, or else an imitation of it."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest

from mmext.compat import install_mmcv_ext, undo_accelerate
from mmext.compat.compiled_mmcv.wrappers import compiled_extension


@pytest.fixture
def extension(monkeypatch):
    """``mmcv._ext`` as ``mmcv.ops`` sees it.

    The imitation computes with mmext's kernels, so it shows where a call goes, and not whether
    MMCV agrees. For that, compare with ``mmcv_answers``.
    """
    install_mmcv_ext()
    importlib.import_module("mmcv.ops")
    module = compiled_extension(load=True)
    if module is None:
        from mmext.compat.mmcv_ext import FUNCTIONS

        stand_in, module = sys.modules["mmcv._ext"], module_from_spec(ModuleSpec("mmcv._ext", None))
        vars(module).update(FUNCTIONS)
        monkeypatch.setitem(sys.modules, "mmcv._ext", module)
        for name, user in list(sys.modules.items()):
            if name.startswith("mmcv.ops.") and getattr(user, "ext_module", None) is stand_in:
                monkeypatch.setattr(user, "ext_module", module)
    before = dict(vars(module))
    yield module
    undo_accelerate()
    vars(module).update(before)

import gc
import shutil
import sys

import pytest

from mmext.compat import undo_accelerate
from mmext.ops.runtime import registry as specs
from tests.docs.folder import furnish
from tests.docs.names import REGISTRIES
from tests.docs.reader import Reader
from tests.docs.shrinking import shrunk_configs


@pytest.fixture(scope="module")
def furnished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("furnished")
    with pytest.MonkeyPatch.context() as patch, shrunk_configs():
        patch.chdir(folder)
        furnish()
        yield folder


@pytest.fixture
def reader(furnished, tmp_path, monkeypatch):
    """A reader in a folder of their own. What their code registers or imports from it is undone."""
    # As in tests/conftest.py, for what the pages before this one have imported.
    gc.collect()
    gc.freeze()
    folder = shutil.copytree(furnished, tmp_path / "here")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(specs, "_SPECS", dict(specs._SPECS))
    yield Reader()
    undo_accelerate()
    theirs = {path.stem for path in folder.glob("*.py")}
    for name in theirs:
        sys.modules.pop(name, None)
    for registry in (*REGISTRIES, *(registry.root for registry in REGISTRIES)):
        for name, entry in list(registry.module_dict.items()):
            if entry.__module__ in {"__main__", *theirs}:
                del registry.module_dict[name]

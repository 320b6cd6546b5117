"""What MMEngine 0.10 cannot do on today's Python, torch and setuptools, for any script."""

import importlib.util
from contextlib import ExitStack

from mmengine.runner.checkpoint import CheckpointLoader

from .find_loader import supply_find_loader, withdraw_find_loader
from .legacy_format import legacy_files_repacked
from .package_configs import package_configs
from .patching import replaced
from .safe_load import mmengine_classes_allowed

_patches = ExitStack()
_closed: list[str] = []


def close_gaps() -> list[str]:
    """Patch MMEngine until :func:`reopen_gaps`, and return a phrase for each patch.

    Only MMEngine's loader accepts more classes: a plain ``torch.load`` stays as strict as it was.
    """
    if not _closed:
        load = legacy_files_repacked()(CheckpointLoader.load_checkpoint)
        load = mmengine_classes_allowed()(load)
        _patches.enter_context(replaced(CheckpointLoader, "load_checkpoint", staticmethod(load)))
        _closed.append("MMEngine's reading of its own checkpoints")
        if importlib.util.find_spec("pkg_resources") is None:
            _patches.enter_context(package_configs())
            _closed.append("MMEngine's need of pkg_resources for `package::` configs")
        if supply_find_loader():
            _patches.callback(withdraw_find_loader)
            _closed.append("MMEngine's and MMCV's calls of pkgutil.find_loader")
    return list(_closed)


def reopen_gaps() -> None:
    """Undo :func:`close_gaps`."""
    _patches.close()
    _closed.clear()

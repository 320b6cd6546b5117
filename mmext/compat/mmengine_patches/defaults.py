"""The patches that any script needs, for MMEngine 0.10 on today's Python, torch and setuptools."""

import importlib.util

from mmengine.config import config
from mmengine.runner.checkpoint import CheckpointLoader

from ..patch_table import PATCHES
from ..patching import apply_patch, undo_patch
from ..safe_load import mmengine_classes_allowed
from ..safe_load.legacy_format import legacy_files_repacked
from .find_loader import patch_find_loader
from .package_configs import PACKAGE_LOOKUPS


def patch_mmengine() -> list[str]:
    """Patch MMEngine until :func:`unpatch_mmengine`, and return a phrase for each patch.

    Only MMEngine's loader accepts more classes: a plain ``torch.load`` stays as strict as it was.
    """
    load = mmengine_classes_allowed()(legacy_files_repacked()(CheckpointLoader.load_checkpoint))
    apply_patch("checkpoint_classes", CheckpointLoader, load_checkpoint=staticmethod(load))
    applied = ["checkpoint_classes"]
    if importlib.util.find_spec("pkg_resources") is None:
        apply_patch("pkg_resources", config, **PACKAGE_LOOKUPS)
        applied.append("pkg_resources")
    if patch_find_loader():
        applied.append("find_loader")
    return [PATCHES[key].why for key in applied]


def unpatch_mmengine() -> None:
    """Undo :func:`patch_mmengine`."""
    for key in ("checkpoint_classes", "pkg_resources", "find_loader"):
        undo_patch(key)

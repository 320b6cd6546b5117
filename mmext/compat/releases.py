"""The releases of OpenMMLab's packages that mmext runs on, which pip sees only with an extra.

Several distributions own each of these folders, and pip writes one over another. So a remedy names
only what is missing, or the distribution that is already there. ``mmext --help`` and the import
hooks use this module, so its other imports wait until they are needed.
"""

import re
import shlex
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec

_NAMES = {"mmcv": "MMCV", "mmengine": "MMEngine", "mmdet": "MMDetection"}
# What the extra `lite` installs, by module.
LITE = {
    "mmcv": "mmcv-lite>=2.1,<2.2",
    "mmengine": "mmengine>=0.10.7,<0.11",
    "mmdet": "mmdet>=3.3,<3.4",
}
# OpenMMLab's MMDetection refuses the versions of OneDL's MMCV, so the families are not mixed.
_ONEDL = {"mmcv": "onedl-mmcv", "mmengine": "onedl-mmengine", "mmdet": "onedl-mmdetection"}
# OneDL's MMDetection carries the numbers on from 3.4.
_VERSIONS = {"mmengine": ">=0.10.7,<0.11", "mmdet": ">=3.3,<4"}


def mmcv_is_lite() -> bool:
    """Whether MMCV is installed without its compiled extension. This does not import it."""
    spec = find_spec("mmcv")
    folders = spec.submodule_search_locations if spec else None
    return bool(folders) and PathFinder.find_spec("mmcv._ext", folders) is None


def mmcv_is_2_2() -> bool:
    """Whether the installed MMCV is a release of 2.2."""
    return re.findall(r"\d+", import_module("mmcv").__version__)[:2] == ["2", "2"]


def has_onedl_fork() -> bool:
    """Whether MMCV, MMEngine or MMDetection is installed under OneDL's name for it."""
    from importlib.metadata import distributions

    return any(any(distributions(name=name)) for name in _ONEDL.values())


def install_advice(module: str) -> str:
    """Say that ``module`` is missing, with one command for it and all else that is.

    Args:
        module: A key of :data:`LITE`.
    """
    missing = [name for name in LITE if name == module or find_spec(name) is None]
    command = shlex.join((_ONEDL if has_onedl_fork() else LITE)[name] for name in missing)
    *others, last = (_NAMES[name] for name in missing)
    subject = f"{', '.join(others)} and {last} are" if others else f"{last} is"
    return f"{subject} not installed. Run `pip install {command}`."


def require_installed(*modules: str) -> None:
    """Raise ``ModuleNotFoundError`` with :func:`install_advice` if one of these is missing."""
    for module in modules:
        if find_spec(module) is None:
            raise ModuleNotFoundError(install_advice(module), name=module)


def check_version(module: str, version: str) -> None:
    """Raise :class:`UserError` unless mmext runs on this version of ``mmengine`` or ``mmdet``."""
    from packaging.specifiers import SpecifierSet

    if not SpecifierSet(_VERSIONS[module]).contains(version, prereleases=True):
        from importlib.metadata import packages_distributions

        from mmext.utils import UserError

        owner = packages_distributions().get(module, [module])[0]
        raise UserError(
            f"mmext does not run on {_NAMES[module]} {version}. Run `pip install --no-deps "
            f"'{owner}{_VERSIONS[module]}'`, or ask conda for that if it came from there."
        )

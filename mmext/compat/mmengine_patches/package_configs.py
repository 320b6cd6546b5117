"""Configs that inherit from a package's: ``_base_ = 'mmext::...'``, and ``'mmdet::...'``.

A pure-Python config writes the first as ``from mmext.configs.s2anet.s2anet_r50_dota import *``.

MMEngine knows only a fixed list of packages, and finds them with ``pkg_resources``, which
setuptools no longer ships.
"""

import importlib.util
import re
from pathlib import Path

from mmengine.config import Config, ConfigDict
from mmengine.config import config as _config
from mmengine.config.utils import MODULE2PACKAGE

from mmext.utils.config_files import configs_folder, find_config

from ..patching import apply_patch, patch
from ..releases import require_installed

PREFIX = "mmext::"
_get_cfg_path = Config._get_cfg_path
_parse_lazy_import = Config._parse_lazy_import


def allow_mmext_bases() -> None:
    """From now on, any config in this process may name a base as ``'mmext::...'``."""
    apply_patch(
        "mmext_bases",
        Config,
        _get_cfg_path=staticmethod(_find_base),
        _parse_lazy_import=staticmethod(_read_pure_python),
    )


def _read_pure_python(filename: str) -> tuple[ConfigDict, set[str]]:
    """A pure-Python config or one of its bases, and the names that it imports."""
    if re.search(rb"^_base_\s*=", Path(filename).read_bytes(), re.MULTILINE):
        # MMEngine refuses to mix the two styles, but such a base is only values.
        values = Config.fromfile(filename, lazy_import=False).to_dict()
        return Config._dict_to_config_dict_lazy(values), set()
    with patch("package_bases", _config, **PACKAGE_LOOKUPS):
        return _parse_lazy_import(filename)


def _find_base(cfg_path: str, filename: str) -> tuple[str, str | None]:
    """A base's path, and the scope that MMEngine is to put on its types."""
    if cfg_path.startswith(PREFIX):
        # No scope: the types without a prefix in mmext's configs are MMDetection's.
        return str(find_config(cfg_path.removeprefix(PREFIX))), None
    if cfg_path.startswith("mmdet::"):  # As in some of mmext's configs.
        require_installed("mmdet")
    with patch("package_bases", _config, **PACKAGE_LOOKUPS):
        return _get_cfg_path(cfg_path, filename)


def _origin(package: str) -> str | None:
    """MMEngine asks by pip's name, as in ``mmsegmentation`` for the module ``mmseg``."""
    module = next((m for m, name in MODULE2PACKAGE.items() if name == package), package)
    spec = importlib.util.find_spec(module)
    return None if spec is None else spec.origin


def _is_installed(package: str) -> bool:
    return _origin(package) is not None


def _installed_path(package: str) -> str:
    if package == "mmext":  # MMEngine looks for `mmext.configs.x` in `configs/x.py` under this.
        return str(configs_folder(package).parent)
    origin = _origin(package)
    if origin is None:
        raise ModuleNotFoundError(f"{package} is not installed", name=package)
    return str(Path(origin).parent)


PACKAGE_LOOKUPS = {"is_installed": _is_installed, "get_installed_path": _installed_path}

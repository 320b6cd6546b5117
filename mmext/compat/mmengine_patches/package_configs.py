"""Configs that inherit from a package's: ``_base_ = 'mmext::...'``, and ``'mmdet::...'``.

MMEngine knows only a fixed list of packages, and finds them with ``pkg_resources``, which
setuptools no longer ships.
"""

import difflib
import importlib.util
from pathlib import Path

from mmengine.config import Config
from mmengine.config import config as _config
from mmengine.config.utils import MODULE2PACKAGE

import mmext
from mmext.utils import UserError

from ..patching import apply_patch, patch
from ..releases import require_installed

PREFIX = "mmext::"
_get_cfg_path = Config._get_cfg_path


def find_config(name: str) -> Path:
    """Find a config that comes with mmext.

    An installed package has them in ``mmext/.mim/configs``, and a checkout in ``configs``.

    Args:
        name: The config's path within that folder.

    Returns:
        The absolute path of the file.

    Example:
        >>> find_config("s2anet/s2anet_r50_dota.py").name
        's2anet_r50_dota.py'
    """
    package = Path(mmext.__file__).resolve().parent
    folders = [package / ".mim" / "configs", package.parent / "configs"]
    folder = next(filter(Path.is_dir, folders), None)
    if folder is None:
        raise UserError(f"mmext has no configs in {folders[0]} or {folders[1]}. Install it again.")
    if (folder / name).is_file():
        return folder / name
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*.py")]
    nearest = difflib.get_close_matches(name, names, n=1)
    remedy = f"Did you mean {nearest[0]}?" if nearest else "Check the name."
    raise UserError(f"mmext has no config {name} in {folder}. {remedy}")


def allow_mmext_bases() -> None:
    """From now on, any config in this process may name a base as ``'mmext::...'``."""
    apply_patch("mmext_bases", Config, _get_cfg_path=staticmethod(_find_base))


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
    origin = _origin(package)
    if origin is None:
        raise ModuleNotFoundError(f"{package} is not installed", name=package)
    return str(Path(origin).parent)


PACKAGE_LOOKUPS = {"is_installed": _is_installed, "get_installed_path": _installed_path}

"""From what a user names, such as ``mmdet::yolo/...``, to a config file, without torch."""

import difflib
import importlib.util
import os
import re
from pathlib import Path

import mmext

from .errors import UserError
from .files import PathLike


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
    return _package_config("mmext", name)


def named_path(path: PathLike) -> Path:
    """Return the path that a user means, who may begin it with ``~`` or ``package::``."""
    name = os.fspath(path)
    package = re.fullmatch(r"(\w+)::(.*)", name)
    if package and not os.path.exists(name):
        return _package_config(package[1], package[2])
    return Path(os.path.expanduser(name))


def require_config_file(path: PathLike) -> Path:
    """Return :func:`named_path`, or raise :class:`UserError` if that is no file."""
    file = named_path(path)
    if not os.path.isfile(file):
        raise UserError(
            f"There is no config file at {path}. "
            "Give the path of one, or name one of mmext's, as in mmext::s2anet/s2anet_r50_dota.py."
        )
    return file


def configs_folder(package: str) -> Path:
    """Where a package keeps its configs, by OpenMMLab's convention. It is not imported."""
    if package == "mmext":
        origin: str | None = mmext.__file__
    else:
        origin = getattr(importlib.util.find_spec(package), "origin", None)
    if origin is None:
        raise UserError(f"{package}:: names a config of {package}, which is not installed.")
    root = Path(origin).resolve().parent
    folders = [root / ".mim" / "configs", root.parent / "configs"]
    folder = next(filter(Path.is_dir, folders), None)
    if folder is None:
        raise UserError(
            f"{package} has no configs in {folders[0]} or {folders[1]}. Install it again."
        )
    return folder


def _package_config(package: str, name: str) -> Path:
    folder = configs_folder(package)
    if os.path.isfile(folder / name):
        return folder / name
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*.py")]
    nearest = difflib.get_close_matches(name, names, n=1)
    remedy = f"Did you mean {nearest[0]}?" if nearest else "Check the name."
    raise UserError(f"{package} has no config {name} in {folder}. {remedy}")

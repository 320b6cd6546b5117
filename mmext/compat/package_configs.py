"""``_base_ = 'mmdet::...'`` without ``pkg_resources``, which setuptools no longer ships."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmengine.config import config as _config

from .patching import replaced


@contextmanager
def package_configs() -> Iterator[None]:
    """Let the configs that are read in this block inherit from those of installed packages."""
    with (
        replaced(_config, "is_installed", _is_installed),
        replaced(_config, "get_installed_path", _installed_path),
    ):
        yield


def _is_installed(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def _installed_path(package: str) -> str:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{package} is not installed", name=package)
    return str(Path(spec.origin).parent)

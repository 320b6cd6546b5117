"""Reading configs, and looking things up in them."""

import copy
import logging
import os
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.logging import print_log
from mmengine.registry import DefaultScope

import mmext.registry  # noqa: F401
from mmext.compat.mending import install_mends
from mmext.utils import UserError
from mmext.utils.config_files import require_config_file
from mmext.utils.files import PathLike

from .config_options import unread_options
from .config_text import LiteralConfig
from .errors import user_message


def load_config(
    path: PathLike,
    *,
    work_dir: PathLike | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> Config:
    """Read a config file and apply overrides to it.

    Args:
        path: The config file, or a package's, as in ``'mmext::s2anet/s2anet_r50_dota.py'``.
        work_dir: The folder for logs and checkpoints. The default is the config's own
            ``work_dir``, or else ``work_dirs/<name of the file>``.
        cfg_options: Values by dotted key, such as ``{'train_cfg.max_iters': 100}``. One that
            nothing would read gets a warning.

    Returns:
        MMEngine's ``Config``, with ``work_dir`` set.

    Example:
        >>> cfg = load_config("mmext::s2anet/s2anet_r50_dota.py", cfg_options={"resume": True})
        >>> cfg.work_dir
        'work_dirs/s2anet_r50_dota'
    """
    cfg, warnings = read_config(path, work_dir, cfg_options or {})
    log_warnings(warnings)
    return cfg


def log_warnings(warnings: Iterable[str]) -> None:
    """Write the warnings on a config's overrides to the current log."""
    for warning in warnings:
        print_log(warning, "current", logging.WARNING)


def read_config(
    path: PathLike, work_dir: PathLike | None, options: Mapping[str, Any], *, testing: bool = False
) -> tuple[Config, list[str]]:
    """What :func:`load_config` gives, and its warnings, for a run that has no log yet."""
    file = require_config_file(path)
    # The config's `custom_imports` may import mmdet.models or MMRotate.
    install_mends()
    try:
        cfg = LiteralConfig.of(Config.fromfile(file))
    except Exception as error:  # A config is a program, and can fail in any way.
        raise UserError(f"Cannot read the config {path}: {_explain(error)}") from error
    return cfg, override(cfg, path, work_dir, options, testing=testing)


def override(
    cfg: Config,
    path: PathLike,
    work_dir: PathLike | None,
    options: Mapping[str, Any],
    *,
    testing: bool,
) -> list[str]:
    """Apply overrides to the config of the file ``path``, and give the warnings on them."""
    warnings = unread_options(cfg, options, testing=testing)
    for key, value in options.items():
        try:
            # A copy, since MMEngine takes `_delete_` out of the caller's dicts.
            cfg.merge_from_dict({key: copy.deepcopy(value)})
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(f"Cannot set {key} in {path}: {_explain(error)}") from error
    if work_dir is not None:
        cfg.work_dir = os.fspath(work_dir)
    elif cfg.get("work_dir") is None:
        cfg.work_dir = os.path.join("work_dirs", Path(cfg.filename).stem)
    return warnings


def scope_of(cfg: Config) -> AbstractContextManager[Any]:
    """A block in which the registries look types up as the config's runner would."""
    return DefaultScope.overwrite_default_scope(cfg.get("default_scope") or "mmdet")


def tested_dataset(cfg: Config) -> Mapping[str, Any]:
    """The settings of the test set that has the pipeline, from inside any wrappers."""
    return next((one for one in dicts_in(cfg.test_dataloader) if "pipeline" in one), {})


def dicts_in(tree: Any) -> Iterator[dict[str, Any]]:
    """Each dict in a config's part, at any depth, the outer ones first."""
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        for branch in tree:
            yield from dicts_in(branch)


def _explain(error: Exception) -> str:
    """The error in one line, with the line of the config that raised it, if one did."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        # MMEngine runs each config file with `_base_` among its globals.
        if "_base_" in frame.f_globals:
            place = f" ({frame.f_code.co_filename}, line {line})"
    # MMEngine wraps what `custom_imports` raises, which hides a missing library.
    first: BaseException = error
    while isinstance(first, ImportError) and isinstance(first.__context__, ImportError):
        first = first.__context__
    advice = user_message(first)
    return f"{advice or f'{type(error).__name__}: {error}'}{place}"

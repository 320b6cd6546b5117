"""Finding and reading configs, and looking things up in them."""

import argparse
import copy
import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from mmengine.config import Config, DictAction
from mmengine.registry import DefaultScope

import mmext.registry  # noqa: F401
from mmext.compat.mending import install_mends
from mmext.compat.mmengine_patches.package_configs import PREFIX, find_config
from mmext.utils import UserError
from mmext.utils.files import PathLike

from .errors import user_message


def named_path(path: PathLike) -> Path:
    """Return the path that a user means, who may begin it with ``~`` or ``mmext::``."""
    name = os.fspath(path)
    shipped = name.startswith(PREFIX)
    return find_config(name.removeprefix(PREFIX)) if shipped else Path(name).expanduser()


def load_config(
    path: PathLike,
    *,
    work_dir: PathLike | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> Config:
    """Read a config file and apply overrides to it.

    Args:
        path: The config file, or one of mmext's as ``'mmext::s2anet/s2anet_r50_dota.py'``.
        work_dir: The folder for logs and checkpoints. The default is the config's own
            ``work_dir``, or else ``work_dirs/<name of the file>``.
        cfg_options: Values by dotted key, such as ``{'train_cfg.max_iters': 100}``.

    Returns:
        MMEngine's ``Config``, with ``work_dir`` set.

    Example:
        >>> cfg = load_config("mmext::s2anet/s2anet_r50_dota.py", cfg_options={"resume": True})
        >>> cfg.work_dir
        'work_dirs/s2anet_r50_dota'
    """
    file = named_path(path)
    if not file.is_file():
        raise UserError(
            f"There is no config file at {path}. "
            "Give the path of one, or name one of mmext's, as in mmext::s2anet/s2anet_r50_dota.py."
        )
    # The config's `custom_imports` may import mmdet.models or MMRotate.
    install_mends()
    try:
        cfg = Config.fromfile(file)
    except Exception as error:  # A config is a program, and can fail in any way.
        raise UserError(f"Cannot read the config {path}: {_explain(error)}") from error
    for key, value in (cfg_options or {}).items():
        try:
            # A copy, since MMEngine takes `_delete_` out of the caller's dicts.
            cfg.merge_from_dict({key: copy.deepcopy(value)})
        except (KeyError, TypeError) as error:
            raise UserError(f"Cannot set {key} in {path}: {_explain(error)}") from error
    if work_dir is not None:
        cfg.work_dir = os.fspath(work_dir)
    elif cfg.get("work_dir") is None:
        cfg.work_dir = os.path.join("work_dirs", file.stem)
    return cfg


def parse_cfg_options(pairs: Sequence[str]) -> dict[str, Any]:
    """Turn the words after ``--cfg-options`` into values, by MMEngine's rules."""
    parsed = argparse.Namespace(options={})
    action = DictAction([], "options")
    for pair in pairs:
        try:
            action(argparse.ArgumentParser(), parsed, [pair])
        except (ValueError, AssertionError) as error:
            raise UserError(
                f"Cannot read {pair!r} in --cfg-options. Write KEY=VALUE, with no spaces and "
                "with every bracket closed, and put CONFIG and CHECKPOINT before --cfg-options."
            ) from error
    return dict(parsed.options)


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

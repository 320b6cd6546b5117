"""The settings that an exported file carries, so that it is a model by itself."""

import os
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from mmengine.config import Config

from mmext.engine.stored_config import DROPPED, config_source, registered_name, stored_config
from mmext.inference.model_source import LEFT_OUT
from mmext.inference.thresholds import by_label
from mmext.utils import UserError

_FOR_ANY_FILE = ("default_scope", "detect_cfg", "test_dataloader", "test_evaluator")
_FOR_TORCH = ("custom_imports", "channels_last")


def carried_settings(
    cfg: Config,
    classes: Sequence[str],
    score_thr: float | Mapping[str, float] | None,
    model: Mapping[str, Any] | None = None,
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Give a file's entries ``config`` and ``score_thr``, and a note if it cannot load by itself.

    Args:
        cfg: The model's config.
        classes: The model's classes.
        score_thr: The thresholds to store, if any.
        model: The settings of the torch model, for a file that has only its weights.
    """
    keys = _FOR_ANY_FILE if model is None else (*_FOR_ANY_FILE, *_FOR_TORCH)
    values = {key: cfg[key] for key in keys if cfg.get(key) is not None}
    text = config_source(_portable(values if model is None else {**values, "model": model}))
    entries: dict[str, Any] = {"config": text}
    if score_thr is not None:
        by_label(score_thr, classes)  # It refuses a name that is no class.
        entries["score_thr"] = score_thr
    try:
        stored_config(text, "The file", model=model is not None)
    except UserError as error:
        return entries, (str(error),)
    return entries, ()


def _portable(value: Any, key: Any = None) -> Any:
    """Leave out this machine's paths, and name classes as the registries do."""
    if key == "metainfo":
        return value
    if isinstance(value, Mapping):
        return {name: _portable(item, name) for name, item in value.items() if name not in DROPPED}
    if type(value) in (list, tuple):
        return type(value)(map(_portable, value))
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        rooted = PurePosixPath(text).root or PureWindowsPath(text).root or text.startswith("~")
        return LEFT_OUT if rooted or "://" in text else text
    return registered_name(value) if callable(value) else value

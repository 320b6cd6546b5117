"""Settings on which MMEngine or torch would fail with no word of the remedy."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Priority, get_priority

from mmext.compat.releases import has_onedl_fork
from mmext.utils import UserError

_WORKER_SETTINGS = ("persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout")


def drop_worker_settings(cfg: Config) -> list[str]:
    """Remove what torch refuses in a loader with no workers, and return a log line for each."""
    notes = []
    for name in ("train_dataloader", "val_dataloader", "test_dataloader"):
        loader = cfg.get(name)
        if isinstance(loader, dict) and loader.get("num_workers", 0) == 0:
            for setting in _WORKER_SETTINGS:
                if loader.pop(setting, None):
                    notes.append(f"{name}.{setting} is turned off, because num_workers is 0.")
    return notes


def require_scope_package(cfg: Config) -> None:
    """Raise :class:`UserError` for a config of MMRotate's if that package is not installed."""
    if cfg.get("default_scope") == "mmrotate" and importlib.util.find_spec("mmrotate") is None:
        wanted = "onedl-mmrotate torchvision" if has_onedl_fork() else "mmrotate==1.0.0rc1"
        raise UserError(
            f"{cfg.filename} has default_scope='mmrotate', but MMRotate is not installed. "
            f"Run `pip install {wanted}`."
        )


def require_valid_hooks(cfg: Config) -> None:
    """Raise :class:`UserError` unless each hook has a type, and a priority that exists."""
    custom = cfg.get("custom_hooks")
    if custom is not None and not isinstance(custom, list | tuple):
        raise UserError(
            f"custom_hooks must be a list of dicts, but is {custom!r}. An option such as "
            "custom_hooks.0.interval=1 only changes a hook that the config has. Add the hook "
            "there, as in `custom_hooks = [dict(type='mmext.OpAccuracyHook')]`."
        )
    for index, hook in enumerate(custom or ()):
        _require_valid_hook(f"custom_hooks.{index}", hook)
    default = cfg.get("default_hooks")
    if default is not None and not isinstance(default, Mapping):
        raise UserError(
            f"default_hooks must be a dict of hooks by name, but is {default!r}. "
            "A list of hooks goes in custom_hooks."
        )
    for name, hook in (default or {}).items():
        if hook is not None:
            _require_valid_hook(f"default_hooks.{name}", hook)


def _require_valid_hook(key: str, hook: Any) -> None:
    if isinstance(hook, Hook):
        return
    if not isinstance(hook, Mapping) or "type" not in hook:
        raise UserError(
            f"{key} must be a dict with a type, as in dict(type='mmext.OpAccuracyHook'), "
            f"but is {hook!r}."
        )
    if hook.get("priority") is None:
        return
    try:
        get_priority(hook["priority"])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{key}.priority is {hook['priority']!r}. Use a whole number from 0 to 100, or one of "
            f"{', '.join(Priority.__members__)}."
        ) from error


def require_settings(cfg: Config, purpose: str, *names: str) -> None:
    """Raise :class:`UserError` unless the config sets each of ``names``."""
    missing = [name for name in names if cfg.get(name) is None]
    if missing:
        raise UserError(
            f"{cfg.filename} lacks {', '.join(missing)}, which {purpose} needs. "
            "Add that, or use a complete config and not one of its `_base_` parts."
        )

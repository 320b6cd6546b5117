"""``mmext train --show-hooks``."""

from collections.abc import Mapping
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from mmengine.visualization import Visualizer

from mmext.compat.releases import require_installed
from mmext.engine.components import use_mmext_hooks
from mmext.engine.config import load_config
from mmext.engine.config_checks import require_valid_hooks
from mmext.hooks.base.order import describe_order, misplacements
from mmext.utils.files import PathLike


class _HooksOnly(Runner):
    """Orders hooks by MMEngine's own code, with no model, data or folder."""

    def __init__(self) -> None:
        self._hooks: list[Hook] = []


def show_hooks(config: PathLike, *, cfg_options: Mapping[str, Any] | None = None) -> str:
    """List the hooks that training would call at each stage, in order, and any misplaced ones.

    Args:
        config: The config file.
        cfg_options: Values by dotted key, which override the config's.

    Returns:
        The text that the command prints. No model or data set is built for it.

    Example:
        >>> print(show_hooks("mmext::s2anet/s2anet_r18_hituav.py"))  # doctest: +SKIP
    """
    cfg = load_config(config, cfg_options=cfg_options)
    if cfg.get("default_scope") == "mmdet":
        require_installed("mmdet")  # MMEngine would only call its hooks unknown.
    require_valid_hooks(cfg)
    use_mmext_hooks(cfg)
    try:
        Visualizer.get_current_instance()
    except RuntimeError:
        # MMDetection's visualisation hooks ask for the current one as they are built.
        Visualizer.get_instance("show_hooks")
    runner = _HooksOnly()
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope", "mmengine")):
        runner.register_hooks(cfg.get("default_hooks"), cfg.get("custom_hooks"))
    warnings = [
        f"Warning: {message}"
        for hook in runner.hooks
        if any(base.__module__.startswith("mmext.hooks.") for base in type(hook).__mro__)
        for message in misplacements(hook, runner.hooks)
    ]
    return "\n\n".join([describe_order(runner.hooks), *dict.fromkeys(warnings)])

"""Whether a checkpoint's optimiser state can go into the optimiser of the run that resumes it."""

from collections.abc import Mapping
from typing import Any

from mmengine.runner import Runner

from mmext.utils import UserError

from .saved_config import saved_config

_REMEDY = (
    "To train these weights with the new optimiser, pass --cfg-options load_from=CHECKPOINT in "
    "place of --resume."
)


def require_same_optimizer(runner: Runner, checkpoint: Mapping[str, Any]) -> None:
    """Refuse a state on which torch would fail, at once or in the first step.

    Types with the same settings, as Adam and AdamW have, get a warning.
    """
    optimizer = getattr(runner.optim_wrapper, "optimizer", None)
    groups = (checkpoint.get("optimizer") or {}).get("param_groups")
    if optimizer is None or not groups:
        return
    old, new = _type_name(saved_config(checkpoint)), _type_name(runner.cfg)
    if old and new and old != new:
        change = f"The checkpoint's optimiser is {old}, and the config's is {new}"
        if optimizer.defaults.keys() - groups[0].keys():
            raise UserError(f"{change}, which cannot take over its state. {_REMEDY}")
        runner.logger.warning(f"{change}, which takes over its state and settings. {_REMEDY}")
    if len(groups) != len(optimizer.param_groups):
        raise UserError(
            f"The checkpoint's optimiser has {len(groups)} parameter group(s), and the config's "
            f"has {len(optimizer.param_groups)}, so optim_wrapper.paramwise_cfg, the frozen "
            f"layers or the model have changed. {_REMEDY}"
        )


def _type_name(cfg: Any) -> str | None:
    """A pure-Python config has the class itself, and its saved copy the class's import path."""
    kind = cfg
    for key in ("optim_wrapper", "optimizer", "type"):
        kind = kind.get(key) if hasattr(kind, "get") else None
    name = getattr(kind, "__name__", kind)
    return name.rpartition(".")[2] if isinstance(name, str) else None

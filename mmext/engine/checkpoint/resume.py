"""Where a run starts, and what it must know of its checkpoint before anything is built."""

import os
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from mmext import __version__
from mmext.compat.checkpoints import latest_checkpoint, load_checkpoint
from mmext.utils import UserError

from . import state


def choose_start(cfg: Config, resume: bool | str | os.PathLike[str]) -> str | None:
    """Apply ``--resume``, and return a line for the log if there is nothing to resume.

    The run then starts as it would without the flag, from the config's ``load_from`` too.
    """
    if resume is True:
        pointer = Path(cfg.work_dir, "last_checkpoint")
        if not pointer.exists() and latest_checkpoint(cfg.work_dir)[0] is None:
            return f"{cfg.work_dir} has no checkpoint to resume, so the run starts afresh."
        cfg.resume, cfg.load_from = True, None
    elif resume:
        cfg.resume, cfg.load_from = True, os.fspath(resume)
    return None


def take_up(cfg: Config) -> tuple[dict[str, Any] | None, str | None]:
    """Give ``cfg`` the seed of the checkpoint that it resumes, if there is one.

    MMEngine takes that seed too, but only when the sampler has been built with another.

    Returns:
        The checkpoint's ``mmext_run`` entry, with what else the file ``lacks``, and a line for the
        log. Either may be ``None``.
    """
    if not cfg.get("resume") or not _has_plain_runner(cfg):
        return None, None
    location = cfg.get("load_from") or latest_checkpoint(cfg.work_dir)[0]
    if not location:
        return None, None
    checkpoint = load_checkpoint(os.fspath(location), resuming=True)
    run = checkpoint.get(state.KEY)
    if run is not None and run["version"] > state.VERSION:
        raise UserError(
            f"{location} has training state of version {run['version']}, and mmext {__version__} "
            f"resumes versions up to {state.VERSION}. Upgrade mmext."
        )
    if run is not None:
        needed = ["optimizer", *(["param_schedulers"] if cfg.get("param_scheduler") else [])]
        run["lacks"] = [key for key in needed if key not in checkpoint]
    randomness = dict(cfg.get("randomness") or {})
    seed, asked = checkpoint["meta"].get("seed"), randomness.get("seed")
    if seed is None or seed == asked:
        return run, None
    cfg.randomness = {**randomness, "seed": seed}
    instead = "" if asked is None else f", in place of the config's {asked}"
    return run, f"The run keeps its checkpoint's seed, {seed}{instead}."


def _has_plain_runner(cfg: Config) -> bool:
    """Others, such as ``FlexibleRunner``, have checkpoints of their own kinds."""
    kind = cfg.get("runner_type", Runner)
    kind = RUNNERS.get(kind) if isinstance(kind, str) else kind
    return isinstance(kind, type) and issubclass(kind, Runner)

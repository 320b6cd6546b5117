"""Finding the checkpoint that a run resumes, and taking its seed before anything is built."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from mmengine.config import Config
from mmengine.logging import print_log

from mmext import __version__
from mmext.utils import UserError
from mmext.utils.files import PathLike

from . import state
from .fallback import read_latest_sound
from .files import load_checkpoint
from .location import is_work_folder, latest_checkpoint, moved_checkpoint, require_checkpoint


def apply_resume_flag(cfg: Config, resume: bool | str | os.PathLike[str]) -> str | None:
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


def follow_moved_weights(cfg: Config) -> str | None:
    """Find a ``load_from`` in the run's own folder that an earlier try moved aside, and say so."""
    if cfg.get("resume") or not cfg.get("load_from"):
        return None
    moved = moved_checkpoint(os.fspath(cfg.load_from))
    if moved is None or Path(cfg.work_dir).resolve() not in Path(moved).resolve().parents[:2]:
        return None
    note = f"load_from names {cfg.load_from}, which an earlier run moved. Using {moved}."
    cfg.load_from = moved
    return note


def use_checkpoint_seed(cfg: Config) -> str | None:
    """Give ``cfg`` the seed of the checkpoint that it resumes, and return a line for the log.

    MMEngine takes that seed too, but only after the sampler has been built with another. A file
    that cannot be resumed is refused here, before the model and the data are built.
    """
    if not (resume := cfg.get("resume")):
        return None
    # FlexibleRunner also takes the path in `resume`.
    named = cfg.get("load_from") or (isinstance(resume, str) and resume)
    location = os.fspath(named or cfg.work_dir)
    if is_work_folder(location):
        location, checkpoint, _ = read_latest_sound(require_checkpoint(location))
    elif named:
        checkpoint = load_checkpoint(location, resuming=True)
    else:
        return None
    if (version := checkpoint.get(state.KEY, {}).get("version", 0)) > state.VERSION:
        raise UserError(
            f"{location} has training state of version {version}, and mmext {__version__} "
            f"resumes versions up to {state.VERSION}. Upgrade mmext."
        )
    randomness = dict(cfg.get("randomness") or {})
    seed, asked = checkpoint["meta"].get("seed"), randomness.get("seed")
    if seed is None or seed == asked:
        return None
    cfg.randomness = {**randomness, "seed": seed}
    instead = "" if asked is None else f", in place of the config's {asked}"
    return f"The run keeps its checkpoint's seed, {seed}{instead}."


def where_to_resume(work_dir: str) -> str:
    """A sentence for the message of a run that ends before its time."""
    with suppress(UserError):
        if latest := latest_checkpoint(work_dir)[0]:
            return f"The latest checkpoint, which --resume takes, is {latest}."
    return "No checkpoint has been saved."


def find_latest_checkpoint(work_dir: PathLike, *, verify: bool = True) -> str | None:
    """The checkpoint that a work folder resumes from, with warnings in the log on why.

    ``verify`` passes over the damaged and the diverged. It needs checkpoints that are torch files.
    """
    latest, warning = latest_checkpoint(work_dir)
    warnings = [warning] if warning else []
    if latest and verify:
        latest, _, passed_over = read_latest_sound(latest)
        warnings += passed_over
    for warning in warnings:
        print_log(warning, "current", logging.WARNING)
    return latest

"""Finding the checkpoint that a run resumes, and taking its seed before anything is built."""

import logging
import os
import re
from pathlib import Path

from mmengine.config import Config
from mmengine.logging import print_log

from mmext import __version__
from mmext.utils import UserError

from . import state
from .files import is_local, load_checkpoint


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


def use_checkpoint_seed(cfg: Config) -> str | None:
    """Give ``cfg`` the seed of the checkpoint that it resumes, and return a line for the log.

    MMEngine takes that seed too, but only after the sampler has been built with another. A file
    that cannot be resumed is refused here, before the model and the data are built.
    """
    if not (resume := cfg.get("resume")):
        return None
    # FlexibleRunner also takes the path in `resume`.
    named = cfg.get("load_from") or (isinstance(resume, str) and resume)
    if not (location := named or latest_checkpoint(cfg.work_dir)[0]):
        return None
    checkpoint = load_checkpoint(os.fspath(location), resuming=True)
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


def find_latest_checkpoint(work_dir: str) -> str | None:
    """The location that :func:`latest_checkpoint` gives. Its warning goes to the log."""
    latest, warning = latest_checkpoint(work_dir)
    if warning:
        print_log(warning, "current", logging.WARNING)
    return latest


def latest_checkpoint(work_dir: str) -> tuple[str | None, str | None]:
    """The file that ``last_checkpoint`` names, or else the folder's newest and a warning.

    A kill can come before the first ``last_checkpoint``, and can leave it empty where MMEngine
    wrote it. The path in it also goes stale when the folder is moved.
    """
    folder = Path(work_dir).absolute()
    pointer = folder / "last_checkpoint"
    named = pointer.read_text(errors="replace").strip() if os.path.isfile(pointer) else None
    if named is not None and not is_local(named):
        return named, None
    if named is not None and os.path.isfile(named):
        there, own = Path(named).parent, folder / Path(named).name
        # This folder is a copy, or was moved, and the old place may now hold another run.
        if own.is_file() and (there / pointer.name).exists() and not there.samefile(folder):
            return str(own), f"{pointer} names {named}, in another work folder. Using {own}."
        return named, None
    saved = [
        (path.name == Path(named or "").name, path.stat().st_mtime_ns, int(match[1]), str(path))
        for path in folder.glob("*.pth")
        if (match := re.fullmatch(r"(?:epoch|iter)_(\d+)\.pth", path.name)) and path.is_file()
    ]
    if named is None:
        fault = f"{pointer} is missing"
    else:
        fault = f"{pointer} " + (f"names {named}, which is not a file" if named else "is empty")
    if saved:
        latest = max(saved)[-1]
        return latest, f"{fault}. Using {latest}."
    if named is None:
        return None, None
    raise UserError(
        f"{fault}, and its folder has no epoch_N.pth or iter_N.pth. Name a checkpoint with "
        "--resume CHECKPOINT, or leave out --resume to start afresh."
    )

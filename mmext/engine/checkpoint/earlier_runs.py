"""Moving aside the checkpoints that a new run would overwrite, into ``earlier_N``."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mmengine import hooks
from mmengine.dist import barrier, is_main_process
from mmengine.runner import Runner

from mmext.utils.progress import NOTICE

from .hook import INTERIM_KEY, write_pointer
from .location import POINTER, earlier_folders, is_local


class _Saved(NamedTuple):
    step: int
    by_epoch: bool
    path: Path


class EarlierRunsHook(hooks.Hook):
    """Takes over the work folder after the run's first step, and before any hook saves.

    A run that fails sooner leaves the folder's checkpoints and config as they were.
    """

    priority = "HIGHEST"

    def __init__(self) -> None:
        self._done = False
        self._start: dict[bool, int] | None = None  # By by_epoch, if it resumes this folder's run.

    def before_train(self, runner: Runner) -> None:
        if runner.iter and _resumes_own_folder(runner):
            self._start = {True: runner.epoch, False: runner.iter}
        else:  # These would have the other folder's names removed from this one.
            for key in ("keep_ckpt_ids", INTERIM_KEY):
                runner.message_hub.pop_info(key)

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self._take_over(runner)

    def after_train_epoch(self, runner: Runner) -> None:
        self._take_over(runner)  # A run may resume after an epoch's last step.

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        self._take_over(runner)  # Or before a validation, which saves the best.

    def _take_over(self, runner: Any) -> None:
        if self._done:
            return
        self._done = True
        if is_main_process():
            self._set_aside(runner)
            if getattr(runner, "_earlier_config", None):
                runner.dump_config()
        barrier()  # With some strategies, every rank writes a part of a checkpoint.

    def _set_aside(self, runner: Runner) -> None:
        work_dir, start = Path(runner.work_dir), self._start
        found = sorted(_checkpoints(runner))
        moving = [s.path for s in found if start is None or s.step > start[s.by_epoch]]
        pointer = work_dir / POINTER
        if not moving:
            if start is None:
                pointer.unlink(missing_ok=True)
            return
        folders = {work_dir, *(path.parent for path in moving)}
        taken = [number for folder in folders for number in earlier_folders(folder)]
        name = f"earlier_{max(taken, default=0) + 1}"
        (work_dir / name).mkdir()
        if config := getattr(runner, "_earlier_config", None):
            shutil.copyfile(config, work_dir / name / config.name)
        latest = Path(os.fsdecode(pointer.read_bytes()).strip()).name if pointer.is_file() else ""
        # The latest goes last, so that after a kill in between, --resume still finds it.
        for path in sorted(moving, key=lambda path: path.name == latest):
            target = path.parent / name / path.name
            target.parent.mkdir(exist_ok=True)
            if path.name == latest:
                write_pointer(work_dir / name, str(target))
                pointer.unlink(missing_ok=True)
            path.rename(target)
        if start is None:
            pointer.unlink(missing_ok=True)
        elif not pointer.exists():
            resumed = Path(runner.message_hub.get_info("last_ckpt", "")).name
            for path in (saved.path for saved in found if saved.path.name == resumed):
                write_pointer(work_dir, str(path))
        what = "of an earlier run" if start is None else "from after the one that is resumed"
        places = ", ".join(sorted({str(path.parent / name) for path in moving}))
        note = f"{len(moving)} checkpoint(s) {what} were moved to {places}."
        runner.logger.info(note, extra=NOTICE)


def _savers(runner: Runner) -> list[Any]:
    return [hook for hook in runner.hooks if isinstance(hook, hooks.CheckpointHook)]


def _resumes_own_folder(runner: Runner) -> bool:
    named = runner._load_from or runner._resume
    if not isinstance(named, str | os.PathLike):
        return True
    source = Path(named).expanduser().resolve()
    own = [Path(runner.work_dir)]
    for hook in _savers(runner):
        if hook.out_dir is not None:  # Its before_train has yet to add the work folder's name.
            own += [Path(hook.out_dir), Path(hook.out_dir, own[0].name)]
    return any(folder.resolve() in (source, source.parent) for folder in own)


def _checkpoints(runner: Runner) -> Iterator[_Saved]:
    """The checkpoints with the names that this run's hooks or the default ones give."""
    savers = [hook for hook in _savers(runner) if is_local(str(hook.out_dir))]
    templates = {Path(hook.out_dir, hook.filename_tmpl): hook.by_epoch for hook in savers}
    for folder in (runner.work_dir, *(hook.out_dir for hook in savers)):
        templates.setdefault(Path(folder, "epoch_{}.pth"), True)
        templates.setdefault(Path(folder, "iter_{}.pth"), False)
    seen = set()
    for template, by_epoch in templates.items():
        stem = r"(\d+)".join(map(re.escape, re.split(r"\{.*?\}", template.stem)))
        # save_best adds to the front, and published_keys a hash.
        pattern = rf"(?:best_.+_)?{stem}(?:-[0-9a-f]{{8}})?{re.escape(template.suffix)}"
        for path in template.parent.glob("*"):
            if (match := re.fullmatch(pattern, path.name)) and path not in seen:
                seen.add(path)
                yield _Saved(int(match[1]) if match.lastindex else 0, by_epoch, path)

"""The hooks that save checkpoints in a kill-safe order, and that carry the resume state."""

import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import mmengine.runner
from mmengine import hooks
from mmengine.dist import get_world_size, is_main_process
from mmengine.runner import Runner

from mmext.compat.patching import patch
from mmext.registry import HOOKS
from mmext.utils import atomic_write
from mmext.utils.files import PathLike

from ..subclassing import with_subclass
from ..train_loops import ResumableLoop, Save
from . import files, state
from .location import POINTER, is_local
from .optimizer_fit import require_same_optimizer
from .schedule import ResumedSchedule

#: In the message hub: the names of checkpoints that SIGTERM saved, and that the next replaces.
INTERIM_KEY = "mmext_interim_ckpts"

# What atomic_write names a checkpoint, the config and last_checkpoint until they are complete.
_UNFINISHED = [f".partial-{'[0-9a-f]' * 32}{suffix}" for suffix in (".pth", ".py", "")]


@HOOKS.register_module()
class CheckpointHook(hooks.CheckpointHook):
    """MMEngine's ``CheckpointHook``, for a run that may be killed at any moment.

    MMEngine removes an old checkpoint before it writes the new one, and writes ``last_checkpoint``
    in place. This hook writes the checkpoint, then replaces ``last_checkpoint``, and then removes.
    At the start it deletes the half-written files of a killed run.

    Args:
        *args: As for ``mmengine.hooks.CheckpointHook``.
        **kwargs: Likewise.

    Example:
        >>> default_hooks = dict(checkpoint=dict(type="mmext.CheckpointHook", interval=1))
    """

    file_backend: Any
    _position: dict[str, int] | None = None  # The epoch and iteration that are being saved.
    _resumable_iter: int | None = None  # That of the latest checkpoint with all the state.

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        if is_main_process():
            _remove_unfinished(runner.work_dir, str(self.out_dir))

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        # FlexibleRunner overwrites these, and is one ahead when it saves after a validation.
        checkpoint["meta"].update(self._position or {})

    def _save_best_checkpoint(self, runner: Runner, metrics: Any) -> None:
        if not self.save_best:  # In `Runner.val`, no `before_train` has made the backend.
            return
        backend = self.file_backend
        deferred = self.file_backend = _DeferredRemoval(backend)
        try:
            super()._save_best_checkpoint(runner, metrics)
        finally:
            self.file_backend = backend
        best = getattr(self, "best_ckpt_path_dict", {}).values()
        for path in deferred.paths - {getattr(self, "best_ckpt_path", None), *best}:
            # A checkpoint from another run's folder names that run's best one, which must stay.
            if not is_local(path) or Path(path).parent.resolve() == Path(self.out_dir).resolve():
                backend.remove(path)

    def _publish_model(self, runner: Runner, ckpt_path: str) -> None:
        # After going back, the best of that time has been replaced or moved aside.
        if is_main_process() and is_local(str(ckpt_path)) and not os.path.exists(str(ckpt_path)):
            runner.logger.warning(f"{ckpt_path} is no longer there, and so is not published.")
            return
        save = mmengine.runner.save_checkpoint

        def save_atomically(checkpoint: dict[str, Any], filename: str) -> None:
            with atomic_write(filename) if is_local(filename) else nullcontext(filename) as path:
                save(checkpoint, os.fspath(path))

        # The format's number is in `meta`. A file without it is one of MMEngine's.
        write = files.save_checkpoint if "meta" in (self.published_keys or ()) else save_atomically
        with patch("checkpoint_writer", mmengine.runner, save_checkpoint=write):
            super()._publish_model(runner, ckpt_path)

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict[str, Any]) -> None:
        _save_with_state(runner, partial(self._save_and_prune, runner, step, meta))

    def _save_interim(self, runner: Runner, iterations: int) -> None:
        """Save all the state out of turn. That takes the place of none of ``max_keep_ckpts``."""
        name = ("iter_{}.pth" if self.by_epoch else self.filename_tmpl).format(iterations)
        if self.file_backend.join_path(self.out_dir, name) != self.last_ckpt:
            interim = runner.message_hub.get_info(INTERIM_KEY, [])
            runner.message_hub.update_info(INTERIM_KEY, [*interim, name])
        runner.logger.info(f"Saving checkpoint at {iterations} iterations, on SIGTERM")
        meta = {"epoch": runner.epoch, "iter": iterations}
        _save_with_state(runner, partial(self._write, runner, name, meta, [], whole=True))

    def _save_and_prune(self, runner: Runner, step: int, meta: dict[str, Any]) -> None:
        pruned: list[int] = []
        if self.max_keep_ckpts > 0:
            steps = [*(kept for kept in self.keep_ckpt_ids if kept != step), step]
            pruned = steps[: -self.max_keep_ckpts]
            self.keep_ckpt_ids.clear()
            self.keep_ckpt_ids.extend(steps)
            # The pruned step is saved too, so a resumed run removes it if this one is killed first.
            runner.message_hub.update_info("keep_ckpt_ids", steps)
        names = [self.filename_tmpl.format(old) for old in pruned]
        self._write(runner, self.filename_tmpl.format(step), meta, names)
        runner.message_hub.pop_info(INTERIM_KEY)

    def _write(
        self, runner: Runner, name: str, meta: Any, pruned: Sequence[str], whole: bool = False
    ) -> None:
        backend = self.file_backend
        if self.max_keep_ckpts > 0:
            pruned = [*pruned, *runner.message_hub.get_info(INTERIM_KEY, [])]
        self.last_ckpt = backend.join_path(self.out_dir, name)
        runner.message_hub.update_info("last_ckpt", self.last_ckpt)
        self._position = {key: meta[key] for key in ("epoch", "iter") if key in meta}
        runner.save_checkpoint(
            self.out_dir,
            name,
            self.file_client_args,
            save_optimizer=whole or self.save_optimizer,
            save_param_scheduler=whole or self.save_param_scheduler,
            meta=meta,
            by_epoch=self.by_epoch,
            backend_args=self.backend_args,
            **self.args,
        )
        self._position = None
        if self.save_optimizer and self.save_param_scheduler:
            self._resumable_iter = meta.get("iter")
        if not is_main_process():
            return
        write_pointer(runner.work_dir, str(self.last_ckpt))
        for old in set(pruned) - {name}:
            path = backend.join_path(self.out_dir, old)
            if backend.isfile(path):
                backend.remove(path)
            elif backend.isdir(path):  # DeepSpeed's checkpoints are folders.
                backend.rmtree(path)


@HOOKS.register_module()
class ResumeStateHook(hooks.Hook):
    """Carries the state of mmext's training loops into a checkpoint's ``mmext_run``, and back.

    It takes no arguments. With a loop of another kind, it warns that resuming is not exact. Any
    other hook of MMEngine's ``CheckpointHook`` class, such as a user's subclass or one that code
    has registered, gets ``mmext.CheckpointHook`` beneath its own methods. If a resumed run has
    a new length, the hook makes the schedule follow it.

    Example:
        >>> default_hooks = dict(resume_state=dict(type="mmext.ResumeStateHook"))
    """

    priority = "LOWEST"
    _loaded: dict[str, Any] | None = None
    _schedule: ResumedSchedule | None = None

    def before_run(self, runner: Runner) -> None:
        _extend_checkpoint_hooks(runner)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if isinstance(loop := runner.train_loop, ResumableLoop) and loop.state_to_save:
            checkpoint[state.KEY] = loop.state_to_save
        # OneCycleLR's state has a function, which no safe loader reads and its config gives back.
        saved = checkpoint.get("param_schedulers") or []
        for schedulers in saved.values() if isinstance(saved, dict) else [saved]:
            for scheduler in schedulers:
                scheduler.pop("anneal_func", None)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._schedule = None
        if runner._resume:
            require_same_optimizer(runner, checkpoint)
            self._schedule = ResumedSchedule(runner, checkpoint)
        if state.KEY in checkpoint:
            needed = ["optimizer", *(["param_schedulers"] if runner.param_schedulers else [])]
            lacks = [key for key in needed if key not in checkpoint]
            self._loaded = {**checkpoint[state.KEY], "lacks": lacks}
            same_ranks = len(self._loaded["ranks"]) == get_world_size()
            if same_ranks and isinstance(runner._train_loop, ResumableLoop):
                runner.logger.addFilter(_not_on_lost_gradients)

    def before_train(self, runner: Runner) -> None:
        _extend_checkpoint_hooks(runner)  # Another hook may have registered one since.
        loaded, self._loaded = self._loaded, None
        schedule, self._schedule = self._schedule, None
        runner.logger.removeFilter(_not_on_lost_gradients)
        if not runner.iter:  # A new run, perhaps from the weights in `load_from`.
            return
        if schedule is not None:
            schedule.reconcile()
        if not isinstance(runner.train_loop, ResumableLoop):
            reason = "its runner or training loop is not one of MMEngine's plain ones"
            state.warn_of_drift(runner, reason)
        elif loaded is not None:
            runner.train_loop.load_resume_state(loaded)


def write_pointer(folder: PathLike, checkpoint: str) -> None:
    """Make the folder's ``last_checkpoint`` name ``checkpoint``."""
    with atomic_write(Path(folder, POINTER)) as pointer:
        pointer.write_bytes(os.fsencode(checkpoint))


def _save_with_state(runner: Runner, save: Save) -> None:
    if isinstance(runner.train_loop, ResumableLoop):
        runner.train_loop.save_with_state(save)
    else:
        save()


def _not_on_lost_gradients(record: logging.LogRecord) -> bool:
    """MMEngine does not know that the loop restores the gradients that were accumulating."""
    return "the gradient of some iterations is lost" not in str(record.msg)


def _extend_checkpoint_hooks(runner: Runner) -> None:
    for place, hook in enumerate(runner.hooks):
        if isinstance(hook, hooks.CheckpointHook):
            runner.hooks[place] = with_subclass(hook, CheckpointHook)


class _DeferredRemoval:
    """A file backend that only notes what it is asked to remove."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.paths: set[str] = set()

    def remove(self, path: str) -> None:
        self.paths.add(path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


def _remove_unfinished(*folders: str) -> None:
    for folder in filter(is_local, folders):
        for pattern in _UNFINISHED:
            for path in filter(Path.is_file, Path(folder).glob(pattern)):
                path.unlink(missing_ok=True)

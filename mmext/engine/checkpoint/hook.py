"""The order in which a run writes and removes files, so that it can be killed between any two.

MMEngine removes the checkpoint that a new one replaces before it writes the new one, and writes
``last_checkpoint`` and the config in place.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner
from mmengine.runner import runner as _runner

from mmext.compat.checkpoints import is_local
from mmext.compat.patching import replaced
from mmext.utils import atomic_write

from ..train_loops import ResumableLoop

# What atomic_write names a checkpoint, the config and last_checkpoint until they are complete.
_UNFINISHED = [f".partial-{'[0-9a-f]' * 32}{suffix}" for suffix in (".pth", ".py", "")]


@contextmanager
def saving_in_safe_order() -> Iterator[None]:
    """Patch ``CheckpointHook`` and the runner for this block."""
    start, save_best = CheckpointHook.before_train, CheckpointHook._save_best_checkpoint

    def before_train(hook: CheckpointHook, runner: Runner) -> None:
        start(hook, runner)
        if is_main_process():
            _remove_unfinished(runner.work_dir, os.fspath(hook.out_dir))

    def save_best_and_then_remove(hook: CheckpointHook, runner: Runner, metrics: Any) -> None:
        backend = _WithoutRemoval(hook.file_backend)
        with replaced(hook, "file_backend", backend):
            save_best(hook, runner, metrics)
        best = getattr(hook, "best_ckpt_path_dict", {}).values()
        # A checkpoint from another run's folder names that run's best one, which must stay.
        for path in backend.spared - {getattr(hook, "best_ckpt_path", None), *best}:
            if not is_local(path) or Path(path).parent.resolve() == Path(hook.out_dir).resolve():
                hook.file_backend.remove(path)

    with (
        replaced(CheckpointHook, "before_train", before_train),
        replaced(CheckpointHook, "_save_checkpoint_with_step", _save_with_state),
        replaced(CheckpointHook, "_save_best_checkpoint", save_best_and_then_remove),
        replaced(Runner, "dump_config", _dump_config),
    ):
        yield


class _WithoutRemoval:
    """A file backend that only notes what it is asked to remove."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.spared: set[str] = set()

    def remove(self, path: str) -> None:
        self.spared.add(path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


def _save_with_state(hook: CheckpointHook, runner: Runner, step: int, meta: dict[str, Any]) -> None:
    save = partial(_save, hook, runner, step, meta)
    if isinstance(runner.train_loop, ResumableLoop):
        runner.train_loop.with_state(save)
    else:
        save({})


def _save(
    hook: CheckpointHook, runner: Runner, step: int, meta: dict[str, Any], entries: dict[str, Any]
) -> None:
    """Write the checkpoint, then point ``last_checkpoint`` at it, and only then prune."""
    backend = hook.file_backend
    pruned: list[int] = []
    if hook.max_keep_ckpts > 0:
        steps = [*(kept for kept in hook.keep_ckpt_ids if kept != step), step]
        pruned = steps[: -hook.max_keep_ckpts]
        hook.keep_ckpt_ids.clear()
        hook.keep_ckpt_ids.extend(steps)
        # With the pruned one still listed, resuming removes it if this process does not get to.
        runner.message_hub.update_info("keep_ckpt_ids", steps)
    name = hook.filename_tmpl.format(step)
    location = hook.last_ckpt = backend.join_path(hook.out_dir, name)
    runner.message_hub.update_info("last_ckpt", location)

    write = _runner.save_checkpoint

    def write_with_entries(checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        write({**checkpoint, **entries}, *args, **kwargs)

    with replaced(_runner, "save_checkpoint", write_with_entries):
        runner.save_checkpoint(
            hook.out_dir,
            name,
            hook.file_client_args,
            save_optimizer=hook.save_optimizer,
            save_param_scheduler=hook.save_param_scheduler,
            meta=meta,
            by_epoch=hook.by_epoch,
            backend_args=hook.backend_args,
            **hook.args,
        )
    if not is_main_process():
        return
    with atomic_write(Path(runner.work_dir, "last_checkpoint")) as pointer:
        pointer.write_text(str(location))
    for old in pruned:
        path = backend.join_path(hook.out_dir, hook.filename_tmpl.format(old))
        if backend.isfile(path):
            backend.remove(path)
        elif backend.isdir(path):  # DeepSpeed's checkpoints are folders.
            backend.rmtree(path)


def _remove_unfinished(*folders: str) -> None:
    for folder in filter(is_local, folders):
        for pattern in _UNFINISHED:
            for path in Path(folder).glob(pattern):
                if path.is_file():
                    path.unlink(missing_ok=True)


def _dump_config(runner: Runner) -> None:
    source = runner.cfg.filename
    target = Path(runner.work_dir, Path(source or f"{runner.timestamp}.py").name)
    # A config in the work folder is the user's input, which the next --resume reads again.
    if is_main_process() and not (source and target.resolve() == Path(source).resolve()):
        with atomic_write(target) as path:
            runner.cfg.dump(os.fspath(path))

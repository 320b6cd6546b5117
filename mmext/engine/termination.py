"""Stopping a training run on SIGTERM, at a place that all ranks agree on, with a checkpoint."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from mmengine.dist import barrier, is_distributed
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.utils.signals import Terminated, on_sigterm, program_handles_sigterm

from .checkpoint.hook import CheckpointHook
from .checkpoint.resume import where_to_resume
from .dist import largest_of_ranks

_SECONDS_BETWEEN_POLLS = 1.0
_MOST_STEPS_BETWEEN_POLLS = 16


@contextmanager
def checkpoint_on_sigterm(runner: Runner) -> Iterator[None]:
    """Make SIGTERM end the training in this block with a checkpoint, and then ``Terminated``."""
    hook = TerminationHook()
    runner.register_hook(hook)
    with nullcontext() if program_handles_sigterm() else on_sigterm(hook.request):
        try:
            yield
        except _Stop:
            hook.requested = True
        else:
            hook.unsaved = None
        finally:
            runner.hooks.remove(hook)
        savers = [saver for saver in runner.hooks if isinstance(saver, CheckpointHook)]
        if savers and hook.unsaved is not None:
            savers[0]._save_interim(runner, hook.unsaved)
            barrier()  # A launcher kills the rest when one rank ends.
    if hook.requested:
        raise Terminated(where_to_resume(runner.work_dir))


class _Stop(BaseException):
    """Unwinds the loops, so that a validation gives back the state that it borrowed."""


class TerminationHook(Hook):
    """Stops the run after a step of training or of validation, once any rank has had SIGTERM.

    Attributes:
        requested: Whether this process has had the signal.
        unsaved: The number of finished iterations, unless a checkpoint has them all.
    """

    priority = "LOWEST"

    def __init__(self) -> None:
        self.requested = False
        self.unsaved: int | None = None
        self._started = self._in_step = False
        self._val_batches = 0  # After how many of this validation's batches the run may stop.
        self._interval = self._countdown = 1
        self._polled = time.monotonic()

    def request(self) -> None:
        if not self._started:
            raise Terminated
        self.requested = True

    def before_train(self, runner: Runner) -> None:
        self._started = True

    def before_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self._in_step = True

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self._in_step = False
        self.unsaved = runner.iter + 1
        self._stop_if_asked(runner)

    def before_val(self, runner: Runner) -> None:
        self._forget_saved(runner)
        # Such a hook may swap the weights until the validation ends, as EMAHook does.
        swapped = any(
            getattr(type(hook), "before_val_epoch", None) is not Hook.before_val_epoch
            for hook in runner.hooks
        )
        waits = self._in_step or (swapped and self.unsaved is not None)
        batches = 0 if waits else len(runner.val_dataloader)
        self._val_batches = -int(largest_of_ranks(torch.tensor([-batches]))[0])

    def after_val_iter(self, runner: Runner, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        if batch_idx < self._val_batches:
            self._stop_if_asked(runner)

    def _forget_saved(self, runner: Runner) -> None:
        savers = (hook for hook in runner.hooks if isinstance(hook, CheckpointHook))
        if any(saver._resumable_iter == self.unsaved for saver in savers):
            self.unsaved = None

    def _stop_if_asked(self, runner: Runner) -> None:
        if self._poll() if is_distributed() else self.requested:
            self._forget_saved(runner)
            raise _Stop

    def _poll(self) -> bool:
        """Ask the ranks about once a second, since that makes the host wait for a GPU."""
        self._countdown -= 1
        if self._countdown:
            return False
        start, self._polled = self._polled, time.monotonic()
        asked, seconds = largest_of_ranks(torch.tensor([self.requested, self._polled - start]))
        # Every rank has the same time now, and so polls at the same step.
        fitting = int(self._interval * _SECONDS_BETWEEN_POLLS / max(seconds, 1e-6))
        self._interval = max(1, min(fitting, 2 * self._interval, _MOST_STEPS_BETWEEN_POLLS))
        self._countdown = self._interval
        return bool(asked)

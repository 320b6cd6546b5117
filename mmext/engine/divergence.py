"""Ending a run that has diverged, before it saves over its last finite checkpoint."""

import math
from typing import Any, NoReturn

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch.nn.parameter import is_lazy

from mmext.utils import UserError
from mmext.utils.state_dicts import nan_tensors, non_finite_tensors
from mmext.utils.text import format_names

from .checkpoint.resume import where_to_resume
from .dist import unwrapped

# A loss scaler skips a step whose loss is not finite, so the weights stay finite and learn nothing.
_MOST_BAD_STEPS = 50


class DivergedError(UserError):
    """The run's weights or losses are no longer finite."""


class DivergenceHook(Hook):
    """Looks at the weights after a loss that is not finite, and before they are saved or scored.

    The loss is read from the message hub, which has it on the host, so a step gains no wait.
    """

    priority = "LOWEST"

    def __init__(self) -> None:
        self._bad_steps = 0
        self._steps = 0
        self._infinite: set[str] = set()
        self._unused: set[str] = set()  # Statistics with a NaN from the start.

    def before_train(self, runner: Runner) -> None:
        self._steps = runner.iter
        # A weight may be infinite by design, and a frozen layer can work with such a variance.
        self._infinite = set(non_finite_tensors(_watched(runner)))
        self._unused = set(nan_tensors(_statistics(runner)))

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._steps = runner.iter + 1

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        losses = runner.message_hub.log_scalars.get("train/loss")
        if losses is None or math.isfinite(losses.current()):
            self._bad_steps = 0
            return
        self._bad_steps += 1
        self._check(runner)
        if self._bad_steps == _MOST_BAD_STEPS:
            self._fail(runner, f"the last {_MOST_BAD_STEPS} losses were not finite")

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._check(runner)

    def before_val(self, runner: Runner) -> None:
        self._check(runner)

    def after_train(self, runner: Runner) -> None:
        self._check(runner)

    def _check(self, runner: Runner) -> None:
        tensors = _watched(runner)
        found = {name: tensors[name] for name in non_finite_tensors(tensors)}
        nans = set(nan_tensors(found)) - self._unused
        if bad := [name for name in found if name in nans or name not in self._infinite]:
            self._fail(runner, f"{len(bad)} tensor(s) are not finite ({format_names(bad, 3)})")

    def _fail(self, runner: Runner, finding: str) -> NoReturn:
        raise DivergedError(
            f"Training has diverged: after iteration {self._steps}, {finding}. "
            f"{where_to_resume(runner.work_dir)} Train again with a lower "
            "optim_wrapper.optimizer.lr, a longer warm-up or optim_wrapper.clip_grad. "
            "mmext.OpAccuracyHook tells where a NaN comes from."
        )


def _watched(runner: Runner) -> dict[str, torch.Tensor]:
    weights = unwrapped(runner.model).named_parameters()
    trained = {name: w.detach() for name, w in weights if w.requires_grad and not is_lazy(w)}
    return trained | _statistics(runner)


def _statistics(runner: Runner) -> dict[str, torch.Tensor]:
    """The norm layers' buffers. Others, such as masks, may hold infinities on purpose."""
    return {
        name: buffer
        for name, buffer in unwrapped(runner.model).named_buffers()
        if name.endswith(("running_mean", "running_var")) and not is_lazy(buffer)
    }

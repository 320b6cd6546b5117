"""Timing the rest of an iteration: data loading, and the optimiser."""

import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from mmengine.runner import Runner

from mmext.compat.patching import patch
from mmext.ops.runtime.observers import profiled_range
from mmext.ops.runtime.timer import Timer

from ..base.optimizers import each_wrapper, wrap_method

# The name under which torch.profiler shows clipping and the optimiser.
OPTIMIZER_RANGE = "clipping and optimiser"


class DataClock:
    """Times the pauses between a runner's stages. That before an iteration is the wait for data.

    MMEngine's ``data_time`` would also count the hooks that follow its timer, such as the one that
    saves checkpoints.

    Attributes:
        ms: The pause before the stage that is running.
    """

    def __init__(self, runner: Runner, patches: ExitStack) -> None:
        self.ms = 0.0
        self._call_hook = runner.call_hook
        patches.push(patch("data_time", runner, call_hook=self._run_stage))
        self._left = time.perf_counter()

    def _run_stage(self, *args: Any, **kwargs: Any) -> None:
        self.ms = (time.perf_counter() - self._left) * 1e3
        self._call_hook(*args, **kwargs)
        self._left = time.perf_counter()


class OptimizerClock:
    """Times clipping, the update and the clearing of gradients, from ``start`` to ``stop``."""

    def __init__(self, optim_wrapper: Any, device: torch.device, patches: ExitStack) -> None:
        self._device = device
        self._timers: list[Timer] | None = None
        self._range = ExitStack()
        self._context: Callable[[], Any] = nullcontext
        for wrapper in each_wrapper(optim_wrapper):
            for name in ("step", "zero_grad"):
                patches.push(wrap_method(wrapper, name, before=self._enter, after=self._leave))

    def start(self, context: Callable[[], Any] = nullcontext) -> None:
        """Time the coming step. Each stage of the optimiser runs inside a ``context()``."""
        self._timers, self._context = [], context

    def stop(self) -> float:
        """The milliseconds since :meth:`start`."""
        timers, self._timers = self._timers or [], None
        self._context = nullcontext
        return sum(timer.ms() for timer in timers)

    def _enter(self, *args: Any, **kwargs: Any) -> None:
        if self._timers is not None:
            self._range.enter_context(self._context())
            self._range.enter_context(profiled_range(OPTIMIZER_RANGE))
            self._timers.append(Timer(self._device))
            self._timers[-1].mark()

    def _leave(self, *args: Any, **kwargs: Any) -> None:
        if self._timers:
            self._timers[-1].mark()
            self._range.close()

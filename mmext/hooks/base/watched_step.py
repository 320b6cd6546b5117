"""Observing the operators for exactly one step of a model."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from mmext.compat.mmcv_watch import watch_mmcv
from mmext.compat.patching import patch
from mmext.engine.dist import unwrapped
from mmext.ops.runtime.observers import OpCall, observing

from ..records import Site
from .layer_lookup import LayerFinder
from .overhead import hook_overhead, overhead_seconds, wait_for_gpu

Watcher = Callable[[OpCall, Site], None]


class WatchedStep:
    """Wraps a model's ``train_step``, ``val_step`` or ``test_step``, for one call.

    MMEngine calls no hook when a step raises, so a hook that subscribed before the step could not
    unsubscribe. Here the subscription begins and ends inside the call.

    Attributes:
        ms: The time that the step took, less the hooks' overhead. ``None`` until it has run.
        method: What it wraps.
        contexts: Entered for the length of the step, outside its time.
    """

    def __init__(self, model: torch.nn.Module, name: str) -> None:
        self.ms: float | None = None
        self.contexts: list[AbstractContextManager[Any]] = []
        self._model, self._name = model, name
        self.method = getattr(model, name)
        self._watchers: list[Watcher] = []
        self._layers = LayerFinder(unwrapped(model))
        self._patch = patch("watched_step", model, **{name: self})

    @classmethod
    def attach(cls, model: torch.nn.Module, phase: str, watcher: Watcher) -> "WatchedStep":
        """Show ``watcher`` each operator call of the next step. Watchers share one wrapper."""
        name = f"{phase}_step"
        step = vars(model).get(name)
        if not isinstance(step, cls):
            step = cls(model, name)
        if watcher not in step._watchers:
            step._watchers.append(watcher)
        return step

    def detach(self) -> None:
        """Restore the model's own method. This is idempotent."""
        if vars(self._model).get(self._name) is self:  # Else another hook has wrapped it for now.
            self._patch.close()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.detach()
        with observing(self._notify_watchers), watch_mmcv(), ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context)
            start = time.perf_counter() - overhead_seconds()
            result = self.method(*args, **kwargs)
            wait_for_gpu()  # MMEngine is about to wait in any case, to read the losses or boxes.
            self.ms = (time.perf_counter() - overhead_seconds() - start) * 1e3
        return result

    def _notify_watchers(self, call: OpCall) -> None:
        with hook_overhead():
            site = Site.of(call, self._layers.layer_of(call))
        for watcher in self._watchers:
            watcher(call, site)

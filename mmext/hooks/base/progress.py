"""The records of the run itself, which a comparison reads: settings, losses and validation."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from torch.nn.parallel import DistributedDataParallel

from mmext.compat.patching import patch
from mmext.engine.dist import unwrapped

from .digests import batch_digest, step_digests
from .journal import Journal
from .settings import settings_of

# Opening a file in every iteration would be slow on a network's disk.
_LINES_PER_WRITE = 20


class Progress:
    """Writes ``settings``, ``first_step``, ``losses`` and ``validation``, for one training run."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._journal = runner, Journal(runner)
        self._batch = 0
        self._lines: list[dict[str, Any]] = []

    def begin_step(self, batch_idx: int, batch: Any) -> None:
        first = not self._journal.position
        self._journal.move_to("train", batch_idx)
        self._batch = batch_digest(batch)
        if first:
            if self._runner.rank == 0:
                self._journal.write("settings", [settings_of(self._runner)])
            self._digest_next_step()

    def end_step(self) -> None:
        # RuntimeInfoHook has already waited for the loss, so reading its copy costs nothing.
        history = self._runner.message_hub.log_scalars.get("train/loss")
        loss = None if history is None else float(history.current())
        self._lines.append({**self._journal.position, "loss": loss, "batch": self._batch})
        if len(self._lines) >= _LINES_PER_WRITE:
            self.flush()

    def validated(self, metrics: Mapping[str, Any]) -> None:
        numbers = {
            str(name): float(value) if math.isfinite(value) else None
            for name, value in metrics.items()
            if isinstance(value, Real)
        }
        if numbers and self._runner.rank == 0:
            position = {"iter": 1, "phase": "val", "train_iter": self._runner.iter}
            self._journal.write("validation", [{**position, "metrics": numbers}])

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        self._journal.write("losses", lines)

    def _digest_next_step(self) -> None:
        model = self._runner.model
        if is_model_wrapper(model) and not isinstance(model, DistributedDataParallel):
            return  # It may shard the weights.
        step, compiled = model.train_step, bool(self._runner.cfg.get("compile"))

        def digested_step(*args: Any, **kwargs: Any) -> Any:
            wrapping.close()
            with step_digests(unwrapped(model), compiled=compiled) as lines:
                result = step(*args, **kwargs)
            self._journal.write("first_step", lines)
            return result

        wrapping = patch("watched_step", model, train_step=digested_step)

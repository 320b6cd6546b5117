"""What the operator hooks share: choosing iterations, watching them and writing records."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.ops.observers import OpCall
from mmext.utils import UserError

from .records import Site, append_records
from .watched_step import WatchedStep


class SamplingHook(Hook, ABC):
    """Watches the first iteration after ``warmup``, and every ``interval``-th from there.

    Each phase is counted by itself, from the start of this process's run, so all ranks choose the
    same iterations and a resumed run warms up again.
    """

    def __init__(self, interval: int, warmup: int) -> None:
        self.interval = self._whole_number("interval", interval, least=1)
        self.warmup = self._whole_number("warmup", warmup, least=0)
        self._seen: Counter[str] = Counter()
        self._trained: int | None = None
        self._position: dict[str, Any] = {}
        self._step: WatchedStep | None = None

    @abstractmethod
    def _begin_sample(self, phase: str) -> None:
        """Prepare for a sampled step."""

    @abstractmethod
    def _watch(self, call: OpCall, site: Site) -> None:
        """Take note of one call. This runs inside the step, beneath autograd."""

    @abstractmethod
    def _end_sample(self, runner: Runner, phase: str, step_ms: float) -> None:
        """Report on the sampled step."""

    def _before_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, mode: str = "train"
    ) -> None:
        if mode == "train":
            self._trained = runner.iter + 1
        past_warmup = self._seen[mode] - self.warmup
        self._seen[mode] += 1
        self._step = None
        if past_warmup < 0 or past_warmup % self.interval:
            return
        # Outside training, runner.iter would build the training loop and its data set.
        self._position = {
            "iter": self._trained if mode == "train" else batch_idx + 1,
            "phase": mode,
        }
        if mode != "train" and self._trained is not None:
            self._position["train_iter"] = self._trained
        self._begin_sample(mode)
        self._step = WatchedStep.attach(runner.model, mode, self._watch)

    def _after_iter(
        self,
        runner: Runner,
        batch_idx: int,
        data_batch: Any = None,
        outputs: Any = None,
        mode: str = "train",
    ) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        step.detach()
        if step.ms is None:
            raise UserError(
                f"{type(self).__name__} watches the model's {mode}_step, which this loop did not "
                f"call. Call runner.model.{mode}_step in the loop, or remove the hook."
            )
        self._end_sample(runner, mode, step.ms)

    def _write(self, runner: Runner, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        """Append records about the latest sampled step to the file ``name``."""
        append_records(
            runner.log_dir, name, runner.rank, ({**self._position, **r} for r in records)
        )

    def _whole_number(self, name: str, value: Any, *, least: int) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise UserError(
                f"{type(self).__name__}: {name} must be a whole number of {least} or more, "
                f"but got {value!r}."
            )
        return value

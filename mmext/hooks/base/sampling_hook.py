"""What the operator hooks share: choosing iterations, watching them and writing records."""

from abc import ABC, abstractmethod
from collections import Counter
from contextlib import ExitStack
from typing import Any

from mmengine.runner import Runner

from mmext.ops.runtime.observers import OpCall
from mmext.utils import UserError
from mmext.utils.arguments import Arguments

from ..records import Site
from .journal import Journal
from .order import warn_if_misplaced
from .reporting_hook import ReportingHook
from .watched_step import WatchedStep


class SamplingHook(ReportingHook, ABC):
    """Watches the first iteration after ``warmup``, and every ``interval``-th from there.

    Each phase is counted by itself, from the start of this process's run, so all ranks choose the
    same iterations and a resumed run warms up again.
    """

    def __init__(self, interval: int, warmup: int, report: bool) -> None:
        valid = Arguments(self)
        self.interval = valid.integer("interval", interval)
        self.warmup = valid.integer("warmup", warmup, least=0)
        self.draws_report = valid.boolean("report", report)
        self._seen: Counter[str] = Counter()
        self._journal: Journal
        self._runner: Runner | None = None
        self._no_call_seen = True
        self._step: WatchedStep | None = None
        # The patches on the runner and its optimiser wrapper, which last for one run.
        self._patches = ExitStack()

    def before_run(self, runner: Runner) -> None:
        """Set the hook up for this runner, if it is new.

        Args:
            runner: MMEngine's runner.
        """
        # One runner may train and then test.
        if runner is not self._runner:
            self._patches.close()
            self._runner, self._journal = runner, Journal(runner)
            warn_if_misplaced(self, runner)
            self._setup(runner)

    def after_run(self, runner: Runner) -> None:
        """Undo the hook's patches, and write the report.

        Args:
            runner: MMEngine's runner.
        """
        self._patches.close()
        super().after_run(runner)

    @abstractmethod
    def _setup(self, runner: Runner) -> None:
        """Prepare for a runner, once."""

    @abstractmethod
    def _begin_sample(self, runner: Runner, phase: str, step: WatchedStep) -> None:
        """Prepare for a sampled step."""

    @abstractmethod
    def _watch(self, call: OpCall, site: Site) -> None:
        """Record one call. This runs inside the step, below autograd in the dispatcher."""

    @abstractmethod
    def _end_sample(self, runner: Runner, phase: str, step_ms: float) -> None:
        """Report on the sampled step."""

    def _before_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, mode: str = "train"
    ) -> None:
        self.before_run(runner)  # A loop that is run by hand leaves that stage out.
        self._journal.move_to(mode, batch_idx)
        past_warmup = self._seen[mode] - self.warmup
        self._seen[mode] += 1
        self._step = None
        if past_warmup < 0 or past_warmup % self.interval:
            return
        self._step = WatchedStep.attach(runner.model, mode, self._on_call)
        self._begin_sample(runner, mode, self._step)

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
        if self._no_call_seen:
            self._no_call_seen = False
            self._journal.event(
                "no_operator",
                f"{type(self).__name__} saw no operator at {self._journal.when}. It sees those of "
                "mmext, of MMCV and of register_op, and this step called none. Many models call "
                "their only one, NMS, in validation and test. To have a function of your own "
                "watched, give it to mmext.ops.register_op.",
            )
        self._end_sample(runner, mode, step.ms)

    def _on_call(self, call: OpCall, site: Site) -> None:
        self._no_call_seen = False
        self._watch(call, site)

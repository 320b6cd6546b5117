"""MMEngine's two training loops, made to go on exactly where a checkpoint was written."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from mmengine.dist import all_gather_object
from mmengine.hooks import EarlyStoppingHook
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch.utils.data import DataLoader

from mmext.utils import UserError

from .checkpoint import state
from .data_order import Feed, sampling
from .dist import on_any_rank
from .eval_context import random_state_kept

Save = Callable[[dict[str, Any]], None]


class ResumableLoop(BaseLoop):
    """What the two loops share. It goes before one of MMEngine's among a class's bases.

    Args:
        runner: The runner.
        dataloader: The loader, or its config.
        resumed: What ``take_up`` read from the checkpoint that the runner will resume, if any.
        settings: The arguments of MMEngine's loop.
    """

    _epoch: int
    _iter: int
    stop_training: bool
    val_begin: int
    val_interval: int
    _decide_current_val_interval: Callable[[], None]

    def __init__(
        self,
        runner: Runner,
        dataloader: Any,
        resumed: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        BaseLoop.__init__(self, runner, dataloader)
        self._last_feed = Feed(self.dataloader, runner.seed)
        # The loop by iteration starts loading at once, before the checkpoint says from where.
        with (
            sampling(self.dataloader, ()) if isinstance(self, IterBasedTrainLoop) else nullcontext()
        ):
            super().__init__(runner, self.dataloader, **settings)
        self._resumed = resumed
        self._batch = 0  # How many of an unfinished epoch's batches have been trained on.
        self._validated = True  # Whether no validation can be owed for the present weights.
        self._postponed: list[Save] | None = None

    @property
    def _feed(self) -> Feed:
        if self._last_feed.loader is not self.dataloader:  # A hook has put in another.
            self._last_feed = Feed(self.dataloader, self.runner.seed)
        return self._last_feed

    def with_state(self, save: Save) -> None:
        """Call ``save`` with a checkpoint's further entries. Every rank must call this.

        In a validation the call waits for the end, so that no hook's share of it is lost.
        """
        if self._postponed is None:
            save(self._entries())
        else:
            self._postponed.append(save)

    def _entries(self) -> dict[str, Any]:
        run = {
            "version": state.VERSION,
            "batch": self._batch,
            "validated": self._validated,
            "stopped": self.stop_training,
            "patience": [(hook.wait_count, hook.best_score) for hook in self._early_stoppers()],
            "ranks": state.gather_ranks(self.runner),
        }
        return {state.KEY: run}

    def _early_stoppers(self) -> list[EarlyStoppingHook]:
        return [hook for hook in self.runner.hooks if isinstance(hook, EarlyStoppingHook)]

    def _begin(self) -> None:
        starts = all_gather_object(self._iter)
        if len(set(starts)) > 1:
            raise UserError(
                f"The processes would start at different iterations, {starts}. Put the work "
                "folder where every machine sees it, or give each the same --resume CHECKPOINT."
            )
        self.runner.call_hook("before_train")
        if self._resumed is not None:
            self._batch, self._validated = self._resumed["batch"], self._resumed["validated"]
            if self._resumed["stopped"] and self._early_stoppers():
                self.stop_training = True
                self.runner.logger.warning(
                    "The run had stopped early. To train on, take EarlyStoppingHook out of "
                    "custom_hooks."
                )
            for hook, saved in zip(self._early_stoppers(), self._resumed["patience"], strict=False):
                hook.wait_count, hook.best_score = saved
            for key in self._resumed["lacks"]:
                state.warn_of_drift(self.runner, f"its checkpoint holds no {key}")
        elif self._iter:
            state.warn_of_drift(self.runner, "its checkpoint holds no random state")
        if self._iter and not self._feed.seekable:
            state.warn_of_drift(self.runner, "its loader has no batches of indices")

    def _restore(self) -> None:
        """Put back the process's state, once the hooks that starting calls again have run."""
        if self._resumed is not None:
            state.restore_rank(self.runner, self._resumed["ranks"])
            self._resumed = None

    def _validate_if_due(self, done: int, last: int) -> None:
        """Checkpoints are written before validation, so a resumed run may start with one."""
        if self._validated:
            return
        self._validated = True
        self._decide_current_val_interval()
        due = done >= self.val_begin and (done % self.val_interval == 0 or done == last)
        if self.runner.val_loop is None or not due:
            return
        saves = self._postponed = []
        try:
            with random_state_kept(), state.buffers_of_first_rank(self.runner):
                self.runner.val_loop.run()
        finally:
            self._postponed = None
        # The ranks can disagree on the best checkpoint, if it is chosen by their own losses.
        if on_any_rank(bool(saves)):
            entries = self._entries()
            for save in saves:
                save(entries)


def stop_workers(runner: Runner) -> None:
    """End the loaders' worker processes, which start again if a loop runs again.

    Left to the garbage collector they hold their memory, and then take five seconds each to end.
    """
    for name in ("_train_loop", "_val_loop", "_test_loop"):
        loop = getattr(runner, name, None)
        if isinstance(loop, ResumableIterLoop):
            loop.drop_iterator()
        if isinstance(loader := getattr(loop, "dataloader", None), DataLoader):
            loader._iterator = None


class ResumableEpochLoop(ResumableLoop, EpochBasedTrainLoop):
    """``EpochBasedTrainLoop``, which also resumes in the middle of an epoch."""

    def run(self) -> Any:
        self._begin()
        if not self._batch:
            self._restore()
            self._validate_if_due(self._epoch, self._max_epochs)
        while self._epoch < self._max_epochs and not self.stop_training:
            self.run_epoch()
            self._validate_if_due(self._epoch, self._max_epochs)
        self.runner.call_hook("after_train")
        return self.runner.model

    def run_epoch(self) -> None:
        self.runner.call_hook("before_train_epoch")
        self.runner.model.train()
        self._restore()
        self._validated = False
        for data_batch in self._feed.one_pass(self._epoch, skip=self._batch):
            self._batch += 1
            self.run_iter(self._batch - 1, data_batch)
        self._batch = 0
        self.runner.call_hook("after_train_epoch")
        self._epoch += 1


class ResumableIterLoop(ResumableLoop, IterBasedTrainLoop):
    """``IterBasedTrainLoop``, which does not load the batches that it has trained on again."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # MMEngine's wrapper stays, for the hooks that restart or replace it.
        self.dataloader_iterator._iterator = self._own_batches = self._batches()

    def drop_iterator(self) -> None:
        """Let go of the loader's workers. Asking for another batch starts new ones."""
        if hasattr(self.dataloader_iterator, "_iterator"):
            self.dataloader_iterator._iterator = self._own_batches = self._batches()

    def _batches(self) -> Iterator[Any]:
        """As a generator, this looks at the iteration only when the first batch is asked for."""
        yield from self._feed.endless(skip=self._iter)

    def run(self) -> Any:
        self._begin()
        self.runner.call_hook("before_train_epoch")
        source = getattr(self.dataloader_iterator, "_iterator", None)
        if self._iter and source is not self._own_batches:
            state.warn_of_drift(self.runner, "a hook has replaced its loader's iterator")
        self._restore()
        self._validate_if_due(self._iter, self._max_iters)
        while self._iter < self._max_iters and not self.stop_training:
            self.runner.model.train()
            self._validated = False
            self.run_iter(next(self.dataloader_iterator))
            self._validate_if_due(self._iter, self._max_iters)
        self.runner.call_hook("after_train_epoch")
        self.runner.call_hook("after_train")
        return self.runner.model

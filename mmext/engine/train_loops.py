"""MMEngine's two training loops, made to resume exactly where a checkpoint was written."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from mmengine.dist import all_gather_object
from mmengine.hooks import EarlyStoppingHook
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from mmengine.runner.loops import _InfiniteDataloaderIterator

from mmext.registry import LOOPS
from mmext.utils import UserError

from .checkpoint import state
from .data_loader import SeekableDataLoader, as_seekable
from .data_order import BatchStream
from .dist import on_any_rank
from .eval_context import random_state_kept

Save = Callable[[], None]


class ResumableLoop(BaseLoop):
    """What the two loops share. It goes before one of MMEngine's among a class's bases.

    Attributes:
        state_to_save: The ``mmext_run`` entry, while :meth:`save_with_state` is saving.
    """

    dataloader: Any
    _epoch: int
    _iter: int
    stop_training: bool
    val_begin: int
    val_interval: int
    _decide_current_val_interval: Callable[[], None]

    def __init__(self, runner: Runner, dataloader: Any, *args: Any, **kwargs: Any) -> None:
        BaseLoop.__init__(self, runner, dataloader)
        loader = as_seekable(self.dataloader)
        # The loop by iteration starts loading at once, before the checkpoint says from where.
        with loader.sampling(()) if isinstance(self, IterBasedTrainLoop) else nullcontext():
            super().__init__(runner, loader, *args, **kwargs)
        self._last_stream = BatchStream(loader, runner.seed)
        self.state_to_save: dict[str, Any] | None = None
        self._resumed: Mapping[str, Any] | None = None
        self._batch = 0  # How many of an unfinished epoch's batches have been trained on.
        self._validated = True  # False from a training step until validation has been considered.
        self._postponed: list[Save] | None = None

    @property
    def _stream(self) -> BatchStream:
        if self._last_stream.loader is not self.dataloader:  # A hook has replaced the loader.
            self.dataloader = as_seekable(self.dataloader)
            self._last_stream = BatchStream(self.dataloader, self.runner.seed)
        return self._last_stream

    def save_with_state(self, save: Save) -> None:
        """Gather :attr:`state_to_save` and call ``save``. Every rank must call this.

        During a validation the call waits until all hooks have seen the metrics, so that the
        checkpoint includes their updates, such as ``ReduceOnPlateauLR``'s.

        Args:
            save: Writes the checkpoint.
        """
        if self._postponed is None:
            self._save([save])
        else:
            self._postponed.append(save)

    def load_resume_state(self, saved: Mapping[str, Any]) -> None:
        """Take the state that :meth:`run` restores.

        Args:
            saved: A checkpoint's ``mmext_run`` entry, with the keys that the file ``lacks``.
        """
        self._resumed = saved

    def _save(self, saves: Sequence[Save]) -> None:
        self.state_to_save = {
            "version": state.VERSION,
            "batch": self._batch,
            "validated": self._validated,
            "stopped": self.stop_training,
            "patience": [(hook.wait_count, hook.best_score) for hook in self._early_stoppers()],
            "ranks": state.gather_ranks(self.runner),
        }
        try:
            for save in saves:
                save()
        finally:
            self.state_to_save = None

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
        if self._iter and not self._stream.loader.seekable:
            state.warn_of_drift(self.runner, "its loader has no batches of indices")
        if self._iter and self._stream.seed != (seed := self.runner.seed):
            state.warn_of_drift(self.runner, f"its config lacks randomness.seed={seed}")

    def _restore(self) -> None:
        """Restore this rank's state. The hooks that a resumed run repeats must have run first."""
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
        except BaseException:
            self._validated = False  # For the checkpoint that SIGTERM saves.
            raise
        finally:
            self._postponed = None
        # The ranks can disagree on the best checkpoint, if it is chosen by their own losses.
        if on_any_rank(bool(saves)):
            self._save(saves)


def stop_workers(runner: Runner) -> None:
    """End the loaders' worker processes, which start again if a loop runs again.

    Left to the garbage collector they hold their memory, and then take five seconds each to end.
    """
    for name in ("_train_loop", "_val_loop", "_test_loop"):
        loop = getattr(runner, name, None)
        if isinstance(loop, ResumableIterLoop):
            loop.reset_iterator()
        if isinstance(loader := getattr(loop, "dataloader", None), SeekableDataLoader):
            loader.stop_workers()


@LOOPS.register_module()
class ResumableEpochLoop(ResumableLoop, EpochBasedTrainLoop):
    """``EpochBasedTrainLoop``, which resumes exactly, also in the middle of an epoch.

    It needs ``mmext.ResumeStateHook`` and ``mmext.CheckpointHook``, which the commands add.

    Args:
        runner: The runner.
        dataloader: The loader, or its config.
        *args: The other arguments of MMEngine's loop.
        **kwargs: Likewise.

    Example:
        >>> train_cfg = dict(type="mmext.ResumableEpochLoop", max_epochs=12, val_interval=1)
    """

    def run(self) -> Any:
        """Train, from the checkpoint's place if the run is resumed.

        Returns:
            The runner's model.
        """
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
        for data_batch in self._stream.one_pass(self._epoch, skip=self._batch):
            self._batch += 1
            self.run_iter(self._batch - 1, data_batch)
        self._batch = 0
        self.runner.call_hook("after_train_epoch")
        self._epoch += 1


class _StreamIterator(_InfiniteDataloaderIterator):
    """MMEngine's iterator over given batches. Hooks restart it, or build another of its type."""

    def __init__(self, dataloader: Any, batches: Iterator[Any] | None = None) -> None:
        self._dataloader, self._epoch = dataloader, 0
        self._iterator = iter(dataloader) if batches is None else batches


@LOOPS.register_module()
class ResumableIterLoop(ResumableLoop, IterBasedTrainLoop):
    """``IterBasedTrainLoop``, which resumes exactly and does not load the batches that it skips.

    It needs ``mmext.ResumeStateHook`` and ``mmext.CheckpointHook``, which the commands add.

    Args:
        runner: The runner.
        dataloader: The loader, or its config.
        *args: The other arguments of MMEngine's loop.
        **kwargs: Likewise.

    Example:
        >>> train_cfg = dict(type="mmext.ResumableIterLoop", max_iters=1000, val_interval=500)
    """

    def __init__(self, runner: Runner, dataloader: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(runner, dataloader, *args, **kwargs)
        self.reset_iterator()

    def reset_iterator(self) -> None:
        """Let go of the loader's workers. Asking for another batch starts new ones."""
        self._own_batches = self._batches()
        self.dataloader_iterator = _StreamIterator(self.dataloader, self._own_batches)

    def _batches(self) -> Iterator[Any]:
        """As a generator, this looks at the iteration only when the first batch is asked for."""
        yield from self._stream.endless(skip=self._iter)

    def run(self) -> Any:
        """Train, from the checkpoint's place if the run is resumed.

        Returns:
            The runner's model.
        """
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

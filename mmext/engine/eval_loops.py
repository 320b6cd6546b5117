"""Validation and test loops whose metrics do not depend on the number of processes.

MMEngine deals out single images. That changes which of them share a batch, and so how each is
padded and what is found in it. Here each rank takes a run of the batches of a single process.
"""

import copy
import itertools
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from mmengine.dataset import DefaultSampler
from mmengine.dist import collect_results, get_dist_info, get_world_size
from mmengine.evaluator import BaseMetric, Evaluator
from mmengine.runner import BaseLoop, TestLoop, ValLoop

from mmext.compat.patching import replaced

from .data_order import set_batch_sampler


class _WholeBatches(BaseLoop):
    evaluator: Evaluator

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dealt: object = None  # The loader that was changed. A hook may put in another.
        self._counted = 0  # How many of this rank's batches are not fillers.
        rank, ranks = get_dist_info()
        batches: Any = copy.copy(self.dataloader.batch_sampler)
        sampler: Any = getattr(batches, "sampler", None)
        if (
            ranks == 1
            or type(sampler) is not DefaultSampler
            or not all(isinstance(metric, BaseMetric) for metric in self.evaluator.metrics)
        ):
            return
        alone = batches.sampler = copy.copy(sampler)
        alone.rank, alone.world_size = 0, 1
        alone.num_samples = alone.total_size = len(sampler.dataset)
        every = list(batches)
        most = math.ceil(len(every) / ranks)
        own = every[rank * most : (rank + 1) * most]
        self._dealt, self._counted = self.dataloader, len(own)
        # As with MMEngine's sampler, the ranks then take as many steps, for hooks that need it.
        fillers = every[-1:] * (most - len(own)) if sampler.round_up else []
        set_batch_sampler(self.dataloader, own + fillers)

    def run(self) -> Any:
        evaluate = self.evaluator.evaluate
        with ExitStack() as stack:
            if self._dealt is not None:
                stack.enter_context(
                    replaced(self.evaluator, "evaluate", lambda size: self._joined(evaluate, size))
                )
            return super().run()

    def run_iter(self, idx: int, data_batch: Any) -> None:
        with ExitStack() as stack:
            if self.dataloader is self._dealt and idx >= self._counted:
                stack.enter_context(replaced(self.evaluator, "process", lambda **_: None))
            super().run_iter(idx, data_batch)

    def _joined(self, evaluate: Callable[[int], Any], size: int) -> Any:
        """Move all results to the first rank in order, where MMEngine would interleave them."""
        if self.dataloader is not self._dealt:
            return evaluate(size)
        for metric in self.evaluator.metrics:
            place = {"tmpdir": metric.collect_dir} if metric.collect_device == "cpu" else {}
            parts = collect_results(
                [metric.results], get_world_size(), metric.collect_device, **place
            )
            metric.results[:] = list(itertools.chain.from_iterable(parts or ()))
        return evaluate(size)


class WholeBatchValLoop(_WholeBatches, ValLoop):
    """``ValLoop`` on the batches of a single process."""


class WholeBatchTestLoop(_WholeBatches, TestLoop):
    """``TestLoop`` on the batches of a single process."""

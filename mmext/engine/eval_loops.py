"""Validation and test loops whose metrics do not depend on the number of processes.

MMEngine deals out single images. That changes which of them share a batch, and so how each is
padded and what is found in it. Here each rank takes a run of the batches of a single process.
"""

import copy
import itertools
import math
from typing import Any

from mmengine.dataset import DefaultSampler
from mmengine.dist import collect_results, get_dist_info, get_world_size
from mmengine.evaluator import BaseMetric, Evaluator
from mmengine.runner import BaseLoop, TestLoop, ValLoop

from mmext.registry import LOOPS

from .data_loader import as_seekable


class _WholeBatches(BaseLoop):
    dataloader: Any
    evaluator: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.dataloader = as_seekable(self.dataloader)
        self._sharded: object = None  # The loader with this rank's batches. A hook may replace it.
        self._counted = 0  # How many of those batches are not padding.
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
        self._sharded, self._counted = self.dataloader, len(own)
        # As MMEngine's sampler does, pad to one number of steps, for hooks that synchronise ranks.
        padding = every[-1:] * (most - len(own)) if sampler.round_up else []
        self.dataloader.set_batches(own + padding)

    def run(self) -> Any:
        """Evaluate the model on the whole data set.

        Returns:
            The metrics by name.
        """
        if self._sharded is None:
            return super().run()
        evaluator = self.evaluator
        self.evaluator = _ShardEvaluator(evaluator, self)
        try:
            return super().run()
        finally:
            self.evaluator = evaluator


class _ShardEvaluator:
    """Wraps an evaluator of any class for one run, to skip padding and join the ranks' results."""

    def __init__(self, evaluator: Evaluator, loop: _WholeBatches) -> None:
        self._evaluator, self._loop, self._batches = evaluator, loop, 0

    def process(self, *args: Any, **kwargs: Any) -> None:
        self._batches += 1
        if self._loop.dataloader is not self._loop._sharded or self._batches <= self._loop._counted:
            self._evaluator.process(*args, **kwargs)

    def evaluate(self, size: int) -> Any:
        """Move all results to the first rank in order, where MMEngine would interleave them."""
        if self._loop.dataloader is self._loop._sharded:
            for metric in self._evaluator.metrics:
                place = {"tmpdir": metric.collect_dir} if metric.collect_device == "cpu" else {}
                parts = collect_results(
                    [metric.results], get_world_size(), metric.collect_device, **place
                )
                metric.results[:] = list(itertools.chain.from_iterable(parts or ()))
        return self._evaluator.evaluate(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._evaluator, name)


@LOOPS.register_module()
class WholeBatchValLoop(_WholeBatches, ValLoop):
    """``ValLoop``, in which each rank takes whole batches of a single process.

    With several processes and ``DefaultSampler``, the metrics are those of one process.

    Args:
        *args: As for MMEngine's loop.
        **kwargs: Likewise.

    Example:
        >>> val_cfg = dict(type="mmext.WholeBatchValLoop")
    """


@LOOPS.register_module()
class WholeBatchTestLoop(_WholeBatches, TestLoop):
    """``TestLoop``, in which each rank takes whole batches of a single process.

    With several processes and ``DefaultSampler``, the metrics are those of one process.

    Args:
        *args: As for MMEngine's loop.
        **kwargs: Likewise.

    Example:
        >>> test_cfg = dict(type="mmext.WholeBatchTestLoop")
    """

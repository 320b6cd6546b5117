"""The hooks' overhead inside a step, which the profiler leaves out."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from mmext.compat.mmengine_patches.devices import active_accelerator
from mmext.ops.runtime.observers import opaque_range

# The name under which torch.profiler shows that work.
OVERHEAD_RANGE = "mmext hooks"

_seconds = _waited = 0.0
_depth = 0


def overhead_seconds() -> float:
    """The total so far in this process."""
    return _seconds


def add_overhead(seconds: float) -> None:
    """For work so brief and frequent that :func:`hook_overhead` would cost more than it does."""
    global _seconds
    if not _depth:
        _seconds += seconds


def waited_seconds() -> float:
    """The part of that total in blocks that wait for the GPU, and so hold up its stream too."""
    return _waited


def in_hook_overhead() -> bool:
    return _depth > 0


@contextmanager
def hook_overhead(*, waits_for_gpu: bool = False) -> Iterator[None]:
    """Count a block as the hooks' overhead. Blocks may nest.

    Args:
        waits_for_gpu: The block reads results from the GPU. The kernels that are still queued
            belong to the step, so they finish before the count begins.
    """
    global _seconds, _waited, _depth
    if waits_for_gpu:
        wait_for_gpu()
    start, waited = time.perf_counter(), _waited
    _depth += 1
    try:
        with opaque_range(OVERHEAD_RANGE):
            yield
    finally:
        _depth -= 1
        spent = time.perf_counter() - start
        if not _depth:
            _seconds += spent
        if waits_for_gpu:
            _waited = waited + spent


def wait_for_gpu() -> None:
    if accelerator := active_accelerator():
        accelerator.synchronize()

"""Sending MMEngine's checkpoint reads and writes to given functions, where no subclass can."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.runner import checkpoint, runner

from ..patching import patch

Function = Callable[..., Any]


@contextmanager
def patch_checkpoint_readers(read: Function, guard: Function) -> Iterator[None]:
    """Make ``load_checkpoint`` use ``read``, and decorate each loader with ``guard(filename)``."""
    loaders = checkpoint.CheckpointLoader
    find = loaders._get_checkpoint_loader

    def find_guarded(filename: str) -> Any:
        return guard(filename)(find(filename))

    with (
        # For `init_cfg=dict(type='Pretrained')`, and for FlexibleRunner's strategies.
        patch("checkpoint_readers", checkpoint, _load_checkpoint=read),
        # For models that read their own pretrained weights, as MMDetection's Swin and PVT do.
        patch("checkpoint_readers", loaders, _get_checkpoint_loader=find_guarded),
    ):
        yield


@contextmanager
def patch_stock_runner(save: Function, load: Function, find_latest: Function) -> Iterator[None]:
    """Make MMEngine's own ``Runner`` save, load and find checkpoints with these functions."""
    with patch(
        "stock_runner",
        runner,
        save_checkpoint=save,
        _load_checkpoint=load,
        find_latest_checkpoint=find_latest,
    ):
        yield

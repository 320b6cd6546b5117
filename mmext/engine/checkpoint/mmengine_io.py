"""mmext's checkpoint reading and writing, for the parts of MMEngine that it does not subclass."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from mmengine.runner import CheckpointLoader, checkpoint, runner

from mmext.compat.patching import patch
from mmext.compat.safe_load import mmengine_classes_allowed

from .files import load_checkpoint, save_checkpoint, weights_only_loading
from .resume import find_latest_checkpoint


@contextmanager
def safe_checkpoint_readers() -> Iterator[None]:
    """Make MMEngine's loaders run no code from a file, such as a backbone's pretrained weights."""

    def read(filename: str, map_location: Any = None, logger: Any = None) -> dict[str, Any]:
        return load_checkpoint(os.fspath(filename), map_location)

    find_loader = CheckpointLoader._get_checkpoint_loader

    def find_safe_loader(filename: str) -> Any:
        return weights_only_loading(filename)(find_loader(filename))

    with (
        mmengine_classes_allowed(),
        # For `init_cfg=dict(type='Pretrained')`, and for FlexibleRunner's strategies.
        patch("checkpoint_readers", checkpoint, _load_checkpoint=read),
        # For models that read their own pretrained weights, as MMDetection's Swin and PVT do.
        patch("checkpoint_readers", CheckpointLoader, _get_checkpoint_loader=find_safe_loader),
    ):
        yield


@contextmanager
def safe_checkpoints(*, resuming: bool = False) -> Iterator[None]:
    """Make MMEngine's ``Runner`` and ``load_checkpoint`` treat checkpoints as the commands do.

    In the block they read with ``weights_only`` on, and a runner writes mmext's format atomically.

    Args:
        resuming: Make a runner refuse a file that holds weights but no training state.

    Returns:
        A context manager. Its end undoes the patches.

    Example:
        >>> with safe_checkpoints():  # doctest: +SKIP
        ...     mmengine.runner.load_checkpoint(model, "work_dirs/my_config/epoch_12.pth")
    """
    functions = {
        "save_checkpoint": save_checkpoint,
        "_load_checkpoint": partial(load_checkpoint, resuming=resuming),
        "find_latest_checkpoint": find_latest_checkpoint,
    }
    with safe_checkpoint_readers(), patch("stock_runner", runner, **functions):
        yield

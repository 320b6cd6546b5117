"""How either of MMEngine's runners writes its checkpoints, config and log under mmext."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import mmengine.runner
from mmengine.dist import master_only
from torch.utils.data import DataLoader

from mmext.compat.patching import patch
from mmext.utils import atomic_write
from mmext.utils.files import full_disk
from mmext.utils.model_files import is_config

from .checkpoint.files import save_checkpoint
from .config_text import LiteralConfig
from .data_loader import as_seekable
from .subclassing import with_subclass

_keeping_config = ContextVar("keeping_config", default=False)


@contextmanager
def earlier_config_kept() -> Iterator[None]:
    """Have a runner that is built in this block leave the config that the work folder has."""
    token = _keeping_config.set(True)
    try:
        yield
    finally:
        _keeping_config.reset(token)


class RunFiles:
    """What ``Runner`` and ``FlexibleRunner`` share. It goes before MMEngine's among the bases."""

    _earlier_config: Path | None = None  # The file that dump_config has yet to replace.

    @staticmethod
    def build_dataloader(*args: Any, **kwargs: Any) -> DataLoader:
        """Build a loader whose batches mmext's loops can choose, and whose workers can be stopped.

        Args:
            *args: As for MMEngine's method.
            **kwargs: Likewise.

        Returns:
            A subclass of ``DataLoader``.
        """
        return as_seekable(mmengine.runner.Runner.build_dataloader(*args, **kwargs))

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Write a checkpoint in mmext's format. A local file appears whole or not at all.

        Args:
            *args: As for MMEngine's method.
            **kwargs: Likewise.
        """
        with (
            patch("checkpoint_writer", mmengine.runner.runner, save_checkpoint=save_checkpoint),
            patch("checkpoint_writer", mmengine.runner.checkpoint, save_checkpoint=save_checkpoint),
        ):
            super().save_checkpoint(*args, **kwargs)  # type: ignore[misc]

    @master_only
    def dump_config(self: Any) -> None:
        source = self.cfg.filename
        target = Path(self.work_dir, Path(source or f"{self.timestamp}.py").name)
        # A config in the work folder is the user's input, which the next --resume reads again.
        # Settings that came out of a model's file have no name of their own to be saved under.
        if source and (not is_config(source) or target.resolve() == Path(source).resolve()):
            return
        self._earlier_config = target if _keeping_config.get() and target.exists() else None
        if self._earlier_config is None:
            with atomic_write(target) as path:
                LiteralConfig.of(self.cfg).dump(path)

    def _log_env(self: Any, *args: Any) -> None:
        # Both runners call this as soon as they have a logger.
        self.logger.addFilter(_escape_surrogates)
        self.logger.handlers[:] = [
            with_subclass(handler, _Handler)
            if isinstance(handler, logging.FileHandler)
            else handler
            for handler in self.logger.handlers
        ]
        super()._log_env(*args)  # type: ignore[misc]


def _escape_surrogates(record: logging.LogRecord) -> bool:
    """A file name that is not UTF-8 has them, and no stream can encode them."""
    if isinstance(record.msg, str):
        record.msg = record.msg.encode(errors="backslashreplace").decode()
    return True


class _Handler(logging.Handler):
    def handleError(self, record: logging.LogRecord) -> None:
        # logging would print a traceback for each line, and train on to a checkpoint with no room.
        if error := full_disk(sys.exc_info()[1]):
            raise OSError(error.errno, error.strerror, getattr(self, "baseFilename", None))
        super().handleError(record)

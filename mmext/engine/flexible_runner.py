"""MMEngine's ``FlexibleRunner``, whose strategy builds the model and reads the checkpoints."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mmengine.runner

from .checkpoint.files import find_checkpoint
from .checkpoint.fit import fit_checked
from .checkpoint.location import is_work_folder
from .checkpoint.resume import find_latest_checkpoint
from .checkpoint.runner_fit import adapt_to_runner, purpose_of
from .components import has_whole_model
from .dist import unwrapped
from .run_files import RunFiles


class FlexibleRunner(RunFiles, mmengine.runner.FlexibleRunner):
    """What the commands put beneath a ``FlexibleRunner``: ``mmext.Runner``'s files and loading.

    A strategy that shards the model loads its own files, and those are not checked.
    """

    _has_loaded: bool
    _laid_out = False

    def load_or_resume(self) -> None:
        # This is the first call after the strategy has built the model.
        if self.cfg.get("channels_last") and not self._laid_out:
            from mmext.models.layout import feed_channels_last  # This needs mmcv._ext.

            self._laid_out = True
            if limit := feed_channels_last(unwrapped(self.model)):
                self.logger.warning(limit)
        if self._has_loaded or self._resume is not True or self._load_from is not None:
            super().load_or_resume()
        elif is_work_folder(self.work_dir):
            self.resume(self.work_dir)
            self._has_loaded = True

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> None:
        with self._checked():
            location = find_checkpoint(os.fspath(filename), folders=True)
            super().load_checkpoint(location, *args, **kwargs)

    def resume(self, filename: str, *args: Any, **kwargs: Any) -> None:
        location = os.fspath(filename)
        if is_work_folder(location):
            location = str(find_latest_checkpoint(location, verify=has_whole_model(self.cfg)))
        with self._checked():
            super().resume(location, *args, **kwargs)

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        # The strategy shows the checkpoint to nothing but the hooks.
        if fn_name == "after_load_checkpoint" and has_whole_model(self.cfg):
            adapt_to_runner(kwargs["checkpoint"], self)
        super().call_hook(fn_name, **kwargs)

    @contextmanager
    def _checked(self) -> Iterator[None]:
        if has_whole_model(self.cfg):
            with fit_checked(self.model, fine_tuning=purpose_of(self) == "fine-tuning"):
                yield
        else:
            strategy = type(self.strategy).__name__
            self.logger.info(f"With {strategy}, a checkpoint's fit and classes are not checked.")
            yield

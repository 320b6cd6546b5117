"""mmext's runner, and how the commands build the runner that a config names."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import mmengine.runner
import torch
from mmengine import registry
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.runner.checkpoint import _load_checkpoint_to_model

from mmext.compat.float32_boxes import keep_boxes_in_float32
from mmext.compat.mending import describe_source_patches, install_mends
from mmext.compat.mmengine_patches.devices import running_on
from mmext.compat.patching import applied_patches
from mmext.registry import RUNNERS
from mmext.utils.files import make_work_dir

from .amp import adapt_amp_to_cpu
from .bands import follow_tiles, require_fitting_bands
from .checkpoint.files import load_checkpoint
from .checkpoint.fit import fit_checked
from .checkpoint.location import is_work_folder
from .checkpoint.mmengine_io import safe_checkpoint_readers
from .checkpoint.resume import find_latest_checkpoint, use_checkpoint_seed
from .checkpoint.runner_fit import adapt_to_runner, purpose_of
from .components import has_whole_model, runner_class, use_mmext_hooks, use_mmext_loops
from .config_checks import drop_worker_settings, require_scope_package, require_valid_hooks
from .cpu_distributed import (
    cpu_process_group,
    require_launcher_device,
    require_launcher_environment,
)
from .dist import unwrapped
from .flexible_runner import FlexibleRunner
from .heading import require_fitting_heading
from .launcher import end_with_torchrun
from .run_files import RunFiles, earlier_config_kept
from .subclassing import combine_subclasses
from .train_loops import stop_workers
from .training_guards import guarded_training


@RUNNERS.register_module()
class Runner(RunFiles, mmengine.runner.Runner):
    """MMEngine's ``Runner`` with mmext's checkpoint files.

    It writes checkpoints and its config atomically, runs no code from a checkpoint, and refuses
    one that does not fit the model. Exact resuming is the work of the loops and hooks.

    Args:
        *args: As for ``mmengine.runner.Runner``.
        **kwargs: Likewise.

    Example:
        >>> Runner.from_cfg(load_config("my_config.py")).train()  # doctest: +SKIP
    """

    def load_or_resume(self) -> None:
        folder = self._load_from or self.work_dir
        if self._has_loaded or not self._resume or not is_work_folder(folder):
            super().load_or_resume()
            return
        latest = find_latest_checkpoint(folder)
        self.logger.info(f"Auto resumed from the latest checkpoint {latest}.")
        self.resume(str(latest))

    def load_checkpoint(
        self,
        filename: str,
        map_location: Any = "cpu",
        strict: bool = False,
        revise_keys: Any = ((r"^module.", ""),),
    ) -> dict[str, Any]:
        """Load weights with the checks of :func:`~mmext.engine.load_weights`.

        The checkpoint's classes are matched by name to those of the loop that is about to run.

        Args:
            filename: A file, a work folder, or any address that MMEngine has a loader for.
            map_location: As in ``torch.load``.
            strict: Refuse spare tensors too.
            revise_keys: Pairs of a pattern and its replacement, for the tensors' names.

        Returns:
            The checkpoint.
        """
        checkpoint = load_checkpoint(os.fspath(filename), map_location, resuming=self._resume)
        adapt_to_runner(checkpoint, self)
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        model = unwrapped(self.model)
        with fit_checked(model, fine_tuning=purpose_of(self) == "fine-tuning"):
            _load_checkpoint_to_model(model, checkpoint, strict, revise_keys=revise_keys)
        self._has_loaded = True
        self.logger.info(f"Load checkpoint from {filename}")
        return checkpoint


@contextmanager
def open_runner(
    cfg: Config, *, device: torch.device | None = None, training: bool = False
) -> Iterator[Runner]:
    """Yield the runner that ``cfg`` describes, after naming mmext's components in ``cfg``.

    The device, the process group and the loaders' workers last until the block ends. With no
    ``device``, MMEngine chooses one. ``training`` adds :func:`guarded_training`.
    """
    end_with_torchrun()
    install_mends()
    from mmdet.utils import setup_cache_size_limit_of_dynamo  # This needs mmcv._ext.

    from mmext.models.layout import feed_channels_last

    require_launcher_device(cfg.get("launcher", "none"), device)
    require_launcher_environment(cfg.get("launcher", "none"))
    require_scope_package(cfg)
    require_valid_hooks(cfg)
    of_tiles = follow_tiles(cfg) if training else []
    require_fitting_bands(cfg)
    require_fitting_heading(cfg)
    make_work_dir(cfg.work_dir)
    notes = drop_worker_settings(cfg)
    asked, kept = (cfg.get("randomness") or {}).get("seed"), None
    if has_whole_model(cfg):
        kept = use_checkpoint_seed(cfg)
        use_mmext_loops(cfg)
    use_mmext_hooks(cfg)
    setup_cache_size_limit_of_dynamo()
    with (
        running_on(device) as device_note,
        cpu_process_group(cfg),
        safe_checkpoint_readers(),
        guarded_training(cfg, _build_runner) if training else _beside_training(cfg) as runner,
    ):
        # FlexibleRunner has only the model's config until it runs.
        built = not isinstance(runner, FlexibleRunner)
        if built and device is not None and device.index is not None:
            # MMEngine gives the data preprocessor no index, and the model outlasts the block.
            runner.model.to(device)
        patches = f"mmext's patches of other packages so far: {', '.join(applied_patches())}."
        for note in filter(None, [device_note, *notes, describe_source_patches(), patches]):
            runner.logger.info(note)
        for level, note in of_tiles:
            runner.logger.log(level, note)
        if kept:
            runner.logger.log(logging.INFO if asked is None else logging.WARNING, kept)
        if built and any((cfg.get(loop) or {}).get("fp16") for loop in ("val_cfg", "test_cfg")):
            keep_boxes_in_float32(runner.model)
        lay_out = built and cfg.get("channels_last")
        if lay_out and (limit := feed_channels_last(unwrapped(runner.model))):
            runner.logger.warning(limit)
        try:
            yield runner
        finally:
            stop_workers(runner)


@contextmanager
def _beside_training(cfg: Config) -> Iterator[Any]:
    """A runner that leaves a work folder the config that its checkpoints were trained with."""
    with earlier_config_kept() if is_work_folder(cfg.work_dir) else nullcontext():
        runner = _build_runner(cfg)
    yield runner


def _build_runner(cfg: Config) -> Any:
    adapt_amp_to_cpu(cfg)
    kind = runner_class(cfg)
    if kind is mmengine.runner.Runner:
        cfg.runner_type = "mmext.Runner"
    _ensure_unique_timestamp(cfg)
    if issubclass(kind, mmengine.runner.Runner):
        return combine_subclasses(kind, Runner).from_cfg(cfg)
    if issubclass(kind, mmengine.runner.FlexibleRunner):
        if cfg.get("env_cfg") is None:  # Its from_cfg passes None, in place of this default.
            cfg.env_cfg = {"dist_cfg": {"backend": "nccl"}}
        return combine_subclasses(kind, FlexibleRunner).from_cfg(cfg)
    return registry.RUNNERS.build(cfg)


def _ensure_unique_timestamp(cfg: Config) -> None:
    """Wait for the next second if a run has this one's log folder, or its logger and visualizer."""
    start = time.time()
    now = time.strftime("%Y%m%d_%H%M%S", time.localtime(start))
    name = cfg.get("experiment_name") or (cfg.filename and Path(cfg.filename).stem)
    logger = f"{name}_{now}" if name else now
    if Path(cfg.work_dir, now).exists() or MMLogger.check_instance_created(logger):
        time.sleep(1 - start % 1)

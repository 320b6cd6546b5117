"""``mmext train``."""

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.config import Config
from mmengine.runner import Runner

from mmext.engine.amp import warn_of_slow_bfloat16
from mmext.engine.checkpoint.location import require_checkpoint
from mmext.engine.checkpoint.resume import apply_resume_flag, follow_moved_weights
from mmext.engine.components import has_whole_model
from mmext.engine.config import read_config
from mmext.engine.config_checks import require_settings
from mmext.engine.divergence import DivergedError
from mmext.engine.runner import open_runner
from mmext.utils import UserError
from mmext.utils.devices import usable_device
from mmext.utils.files import PathLike
from mmext.utils.progress import NOTICE

from .console import open_console


def train(
    config: PathLike,
    *,
    work_dir: PathLike | None = None,
    resume: bool | PathLike = False,
    amp: bool = False,
    auto_scale_lr: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str = "none",
    device: str | torch.device | None = None,
    verbose: bool = False,
    accelerate: bool = False,
) -> Runner:
    """Train the model that a config describes.

    The quick part of :func:`check_data` runs first, unless the config has ``check_data = False``.

    Args:
        config: The config file.
        work_dir: The folder for logs and checkpoints; see :func:`load_config`.
        resume: A checkpoint or a work folder to go on from, or ``True`` for this run's work
            folder. If that has no checkpoint, training starts from the beginning.
        amp: Train in mixed precision: float16 with loss scaling on CUDA, bfloat16 on a CPU.
        auto_scale_lr: Scale the learning rate by the total batch size over the config's
            ``auto_scale_lr.base_batch_size``.
        cfg_options: Values by dotted key, which override the config's.
        launcher: ``'none'``, ``'pytorch'``, ``'slurm'`` or ``'mpi'``.
        device: Any of torch's devices, such as ``'cpu'``, ``'cuda:1'`` or ``'mps'``. The default
            is MMEngine's choice.
        verbose: Show all of MMEngine's output on a terminal too, in place of a progress bar.
        accelerate: Run with ``AccelerateHook(model=True)``, for speed.

    Returns:
        The finished runner, whose ``model`` has the trained weights.

    Example:
        >>> options = {"randomness.seed": 7}
        >>> runner = train("my_config.py", resume=True, cfg_options=options)  # doctest: +SKIP
    """
    place = None if device is None else usable_device(device)
    cfg, warnings = read_config(config, work_dir, {"launcher": launcher, **(cfg_options or {})})
    require_settings(cfg, "training", "model", "train_dataloader", "train_cfg", "optim_wrapper")
    if amp:
        cfg.optim_wrapper.type = "AmpOptimWrapper"
        cfg.optim_wrapper.setdefault("loss_scale", "dynamic")
    if auto_scale_lr:
        _enable_lr_scaling(cfg)
    notes = [apply_resume_flag(cfg, resume), follow_moved_weights(cfg)]
    if cfg.get("load_from"):
        require_checkpoint(cfg.load_from, folders=not has_whole_model(cfg))
    with (
        open_console(verbose=verbose) as console,
        open_runner(cfg, device=place, training=True) as runner,
    ):
        for warning in warnings:
            runner.logger.warning(warning)
        if accelerate:
            runner.register_hook({"type": "mmext.AccelerateHook", "model": True})
        for note in filter(None, notes):
            runner.logger.info(note, extra=NOTICE)
        warn_of_slow_bfloat16(cfg, runner.logger)
        if cfg.get("check_data", True):
            from mmext.data_tools.check.quick import check_before_training  # This needs mmcv._ext.

            check_before_training(runner)
        try:
            with console.watching(runner):
                runner.train()
        except DivergedError:
            from mmext.hooks.base.reporting_hook import report_before_stopping

            report_before_stopping(runner)
            raise
    return runner


def _enable_lr_scaling(cfg: Config) -> None:
    if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
        raise UserError(
            "--auto-scale-lr needs the batch size that the learning rate was chosen for. "
            f"Add `auto_scale_lr = dict(base_batch_size=N)` to {cfg.filename}."
        )
    cfg.auto_scale_lr.enable = True

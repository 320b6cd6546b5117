"""Building an MMEngine runner with mmext's adapters in place."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.logging import MessageHub, MMLogger
from mmengine.model import is_model_wrapper
from mmengine.registry import RUNNERS, DefaultScope
from mmengine.runner import Runner
from mmengine.visualization import Visualizer

from mmext.compat.checkpoint_fit import fitting_checkpoints
from mmext.compat.checkpoints import safe_checkpoints
from mmext.compat.cpu_amp import adapt_amp_to_cpu
from mmext.compat.mending import describe_source_patches, install_mends
from mmext.compat.mmengine_patches.devices import running_on
from mmext.utils.files import PathLike, make_work_dir

from .checkpoint.hook import saving_in_safe_order
from .checkpoint.resume import take_up
from .config_checks import drop_worker_settings, require_scope_package, require_valid_hooks
from .cpu_distributed import (
    cpu_process_group,
    require_launcher_device,
    require_launcher_environment,
)
from .launcher import end_with_torchrun
from .loop_factory import choose_loops
from .train_loops import stop_workers


@contextmanager
def open_runner(
    cfg: Config, *, fine_tuning: bool = False, device: torch.device | None = None
) -> Iterator[Runner]:
    """Yield the runner that ``cfg`` describes. The adapters last until the block ends.

    With ``fine_tuning``, the checkpoint that it loads may fit the model only in part. With no
    ``device``, MMEngine chooses one.
    """
    end_with_torchrun()
    install_mends()
    from mmdet.utils import setup_cache_size_limit_of_dynamo  # This needs mmcv._ext.

    from mmext.models.layout import feed_channels_last

    require_launcher_device(cfg.get("launcher", "none"), device)
    require_launcher_environment(cfg.get("launcher", "none"))
    require_scope_package(cfg)
    require_valid_hooks(cfg)
    make_work_dir(cfg.work_dir)
    resumed, seed_note = take_up(cfg)
    notes = [*drop_worker_settings(cfg), seed_note]
    setup_cache_size_limit_of_dynamo()
    with (
        running_on(device) as device_note,
        cpu_process_group(cfg),
        safe_checkpoints(resuming=bool(cfg.get("resume"))),
        fitting_checkpoints(fine_tuning=fine_tuning),
        saving_in_safe_order(),
    ):
        adapt_amp_to_cpu(cfg)
        _part_from_runs_of_this_second(cfg.work_dir)
        runner = RUNNERS.build(cfg) if "runner_type" in cfg else Runner.from_cfg(cfg)
        if device is not None and device.index is not None:
            # MMEngine gives the data preprocessor no index, and the model outlasts the block.
            runner.model.to(device)
        choose_loops(runner, resumed)
        for note in filter(None, [device_note, *notes, describe_source_patches()]):
            runner.logger.info(note)
        if cfg.get("channels_last"):
            model = runner.model.module if is_model_wrapper(runner.model) else runner.model
            if limit := feed_channels_last(model):
                runner.logger.warning(limit)
        try:
            yield runner
        finally:
            stop_workers(runner)


def _part_from_runs_of_this_second(work_dir: PathLike) -> None:
    """MMEngine names a run's folder, logger and visualizer by the second, and would reuse them."""
    start = time.time()
    now = time.strftime("%Y%m%d_%H%M%S", time.localtime(start))
    if Path(work_dir, now).exists():
        time.sleep(1 - start % 1)
    for kind in (MMLogger, MessageHub, DefaultScope, Visualizer):
        for name in [name for name in kind._instance_dict if name.endswith(now)]:
            # A visualizer is listed by its own class too.
            type(kind._instance_dict.pop(name))._instance_dict.pop(name, None)

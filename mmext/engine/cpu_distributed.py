"""Data-parallel runs on CPUs, where MMEngine would ask for a CUDA device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from mmengine.config import Config
from mmengine.device import get_device
from torch import distributed

from mmext.compat.mmengine_patches.devices import MMENGINE_ACCELERATORS
from mmext.utils import UserError


@contextmanager
def cpu_process_group(cfg: Config) -> Iterator[None]:
    """Join the other processes over gloo, if ``cfg`` has a launcher and the run is on the CPU.

    A runner that is built in this block finds the group and makes none of its own.
    ``cfg.model_wrapper_cfg`` is filled in for a model without a device index.
    """
    launcher = cfg.get("launcher", "none")
    if launcher == "none" or get_device() != "cpu":
        yield
        return
    if launcher != "pytorch":
        raise UserError(
            f"--launcher {launcher} needs GPUs, and this run is on the CPU. "
            "On CPUs, start the command with torchrun and pass --launcher pytorch."
        )
    # These are the settings that Runner.wrap_model uses when the config has none.
    wrapper = cfg.get("model_wrapper_cfg") or {
        "type": "MMDistributedDataParallel",
        "broadcast_buffers": False,
        "find_unused_parameters": cfg.get("find_unused_parameters", False),
    }
    cfg.model_wrapper_cfg = {**wrapper, "device_ids": None}
    if distributed.is_initialized():
        yield
        return
    seconds = cfg.get("env_cfg", {}).get("dist_cfg", {}).get("timeout")
    distributed.init_process_group(
        "gloo", timeout=None if seconds is None else timedelta(seconds=seconds)
    )
    try:
        yield
    finally:
        distributed.destroy_process_group()


def require_launcher_device(launcher: str, device: torch.device | None) -> None:
    """Refuse a device on which several processes cannot run. ``None`` is MMEngine's choice."""
    if launcher == "none":
        return
    kind = get_device() if device is None else device.type
    if kind not in ("cpu", "dipu", *MMENGINE_ACCELERATORS):
        raise UserError(
            f"MMEngine cannot run several processes on {kind}. Leave out --launcher, or pass "
            "--device cpu."
        )
    if device is not None and device.index is not None:
        raise UserError(
            f"With --launcher, each process takes the device of its local rank. Pass --device "
            f"{kind}, and not {device}. CUDA_VISIBLE_DEVICES chooses among GPUs."
        )


def require_launcher_environment(launcher: str) -> None:
    """Refuse ``--launcher pytorch`` in a process that torchrun did not start."""
    needed = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    missing = [name for name in needed if name not in os.environ]
    if launcher == "pytorch" and missing:
        raise UserError(
            f"--launcher pytorch needs {', '.join(missing)} in the environment. Start the command "
            "with torchrun, as in `torchrun --nproc-per-node 2 -m mmext.apis.cli train CONFIG "
            "--launcher pytorch`."
        )

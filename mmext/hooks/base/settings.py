"""A run's config, versions and data as plain text, so that a report never has to run a config."""

import platform
import re
import sys
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
from mmengine.runner import Runner

_PACKAGES = (
    *("mmext", "torch", "torchvision", "mmengine", "mmcv", "mmdet", "mmrotate", "numpy", "cv2"),
)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def settings_of(runner: Runner) -> dict[str, dict[str, str]]:
    """The line of ``settings.jsonl``, for a runner that has begun to train."""
    dataset = getattr(runner.train_dataloader, "dataset", None)
    data = {"iterations": runner.max_iters, "ranks": runner.world_size, "seed": runner.seed}
    if isinstance(dataset, Sized):
        data["training samples"] = len(dataset)
    if isinstance(metainfo := getattr(dataset, "metainfo", None), Mapping):
        data["classes"] = metainfo.get("classes")
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES}
    device = next((weight.device for weight in runner.model.parameters()), torch.device("cpu"))
    versions |= {
        "Python": platform.python_version(),
        "CUDA": torch.version.cuda,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "CPU instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
    }
    return {
        "config": dict(_flattened(runner.cfg.to_dict(), "")),
        "versions": {name: str(value) for name, value in versions.items() if value is not None},
        "data": {name: str(value) for name, value in data.items() if value is not None},
    }


def _flattened(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """The leaves, by the dotted keys that ``--cfg-options`` takes."""
    if isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping) and (value or not key):
        for name, item in value.items():
            yield from _flattened(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, _ADDRESS.sub("", repr(value))

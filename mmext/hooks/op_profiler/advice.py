"""The settings that would shorten a training iteration most, each with an estimate."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.runner import Runner

from mmext.engine.amp import WRAPPER_TYPE, BFloat16OptimWrapper, native_bfloat16
from mmext.engine.dist import unwrapped

from ..layer_tree import Layer
from .layer_trials import Form, time_saved

# A smaller gain is within the error of these estimates.
_LEAST_GAIN, _MOST = 0.05, 3
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class Advice(NamedTuple):
    """A line of ``advice.jsonl``."""

    setting: str
    config: str
    gain: float
    reason: str


@dataclass(frozen=True)
class Pace:
    """A typical iteration, in milliseconds.

    Attributes:
        step: The model's step.
        load: The work of loading one batch, which the ``workers`` share.
        workers: The loader's.
        batch_size: Likewise.
    """

    step: float
    load: float
    workers: int
    batch_size: int

    def iteration(self, *, step_saved: float = 0.0, workers: int | None = None) -> float:
        """Its length with a share of the step saved, or with another number of workers."""
        step, workers = self.step * (1 - step_saved), workers or self.workers
        return max(step, self.load / workers) if workers else step + self.load

    def gain(self, **change: Any) -> float:
        return round(1 - self.iteration(**change) / self.iteration(), 3)


class Adviser:
    """Knows what a run has set, and what its machine allows."""

    def __init__(self, runner: Runner, device: torch.device) -> None:
        self._runner, self._device = runner, device
        self._model = unwrapped(runner.model)
        self._trials: dict[Form, float] = {}

    def advise(self, pace: Pace, tree: Layer | None, peak_bytes: int) -> list[Advice]:
        """The best few. Each gain is for that change alone."""
        found = list(self._workers(pace))
        if tree is not None and tree.ms:
            changes = [*self._forms(pace, tree), *self._freezing(tree)]
            changes += self._checkpointing(tree, peak_bytes)
            found += [one._replace(gain=pace.gain(step_saved=one.gain)) for one in changes]
        found = [advice for advice in found if advice.gain >= _LEAST_GAIN]
        return sorted(found, key=lambda advice: -advice.gain)[:_MOST]

    def free_cores(self, workers: int) -> int:
        """This rank's share of the cores, less those of its threads and its loader's workers."""
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", self._runner.world_size))
        threads = torch.get_num_threads() if self._device.type == "cpu" else 1
        return max(usable_cores() // ranks - threads - workers, 0)

    def _workers(self, pace: Pace) -> Iterator[Advice]:
        free = self.free_cores(pace.workers)
        workers = min(math.ceil(pace.load / pace.step), pace.workers + free)
        if workers > pace.workers:
            yield Advice(
                "loader workers",
                f"train_dataloader.num_workers={workers} train_dataloader.persistent_workers=True",
                pace.gain(workers=workers),
                f"A batch takes {pace.load:.0f} ms to load and {pace.step:.0f} ms to train on, and "
                f"{free} core(s) are free.",
            )

    # The gains of the methods below are shares of the step.

    def _forms(self, pace: Pace, tree: Layer) -> Iterator[Advice]:
        runner, wrapper, on_cpu = (
            self._runner,
            self._runner.optim_wrapper,
            self._device.type == "cpu",
        )
        if self._device.type not in ("cpu", "cuda"):
            return
        can_be_last = runner.cfg.get("runner_type") == "mmext.Runner" and not self._is_narrow()
        autocast = None
        if isinstance(wrapper, AmpOptimWrapper | BFloat16OptimWrapper):
            autocast = getattr(wrapper, "cast_dtype", torch.bfloat16) or torch.float16
        now = Form(can_be_last and bool(runner.cfg.get("channels_last")), autocast)

        def tried(other: Form) -> float:
            if other not in self._trials:
                saved = time_saved(self._model, tree, pace.batch_size, now, other)
                self._trials[other] = saved / tree.ms
            return self._trials[other]

        trial = "A trial of this run's slowest convolutions and linear layers was faster"
        if can_be_last and not now.channels_last:
            gain = tried(now._replace(channels_last=True))
            yield Advice("layout", "channels_last=True", gain, f"{trial} in that layout.")
        if type(wrapper) is OptimWrapper and (not on_cpu or native_bfloat16()):
            half = torch.bfloat16 if on_cpu else torch.float16
            yield Advice(
                "mixed precision",
                f"optim_wrapper.type={WRAPPER_TYPE if on_cpu else 'AmpOptimWrapper'}",
                tried(now._replace(autocast=half)),
                f"{trial} in {str(half).removeprefix('torch.')}. The results will differ a little.",
            )

    def _is_narrow(self) -> bool:
        from mmext.models.layout import narrow_layer  # This imports MMDetection.

        return narrow_layer(self._model) is not None

    def _freezing(self, tree: Layer) -> Iterator[Advice]:
        backbone = getattr(self._model, "backbone", None)
        if backbone is None or getattr(backbone, "frozen_stages", 1) >= 1:
            return
        # Frozen at random, the first layers would never be of use.
        if "Pretrained" not in str(getattr(backbone, "init_cfg", None)):
            return
        names = [name for name, _ in backbone.named_children()]
        second = next((n for n in names if re.fullmatch("(layer|stage)2", n)), None)
        if second is None:
            return
        early = {f"backbone.{name}" for name in names[: names.index(second)]}
        ms = sum(layer.backward_ms for layer in tree.walk() if layer.name in early)
        yield Advice(
            "frozen stages",
            "model.backbone.frozen_stages=1",
            ms / tree.ms,
            f"The backward pass of the pretrained stem and first stage is {ms / tree.ms:.0%} of "
            "the step. They would stop learning, so check the accuracy.",
        )

    def _checkpointing(self, tree: Layer, peak_bytes: int) -> Iterator[Advice]:
        modules = dict(self._model.named_modules())
        settings = self._runner.cfg.get("model")

        def blocks(layer: Layer) -> list[Layer]:
            """The innermost modules that checkpoint. Their parents only hand the setting on."""
            inner = [block for child in layer.children for block in blocks(child)]
            return inner or ([layer] if getattr(modules.get(layer.name), "with_cp", False) else [])

        for part in tree.children:
            own = settings.get(part.name) if isinstance(settings, Mapping) else None
            if not isinstance(own, Mapping) or not own.get("with_cp"):
                continue
            repeated = [block for block in blocks(part) if block.backward_ms]
            share = sum(block.forward_ms for block in repeated) / tree.ms
            # A result is written once and read once in each of two forward passes, at the least.
            more = sum(block.bytes for block in repeated) / 4
            if peak_bytes + more < 0.8 * _memory_bytes(self._device):
                yield Advice(
                    "checkpointing",
                    f"model.{part.name}.with_cp=False",
                    share,
                    f"Running {part.name} forward a second time is {share:.0%} of the step. "
                    f"Keeping its results takes up to about {more / 2**20:.0f} MiB more.",
                )


def usable_cores() -> int:
    """Those that this process may run on, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota, period = _CPU_QUOTA.read_text().split() if _CPU_QUOTA.exists() else ("max", "")
    return min(cores or 1, int(quota) // int(period)) if quota != "max" else cores or 1


def _memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

"""Timing a config's real steps, to fit its run into so many minutes."""

import copy
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DATASETS
from mmengine.runner import Runner

from mmext.compat.mmengine_patches.devices import running_on
from mmext.engine.amp import adapt_amp_to_cpu
from mmext.engine.checkpoint.class_rows import build_without_downloads
from mmext.engine.config import scope_of
from mmext.engine.eval_context import random_state_kept
from mmext.hooks import ModelAccuracyHook
from mmext.models.layout import feed_channels_last
from mmext.utils import UserError

# How long steps are timed, and then the scoring of images, unless the least number takes longer.
_STEP_SECONDS, _SCORING_SECONDS = 10.0, 2.0
_WARM_UP, _LEAST_CALLS = 2, 3
# The first calls are slower, while memory is mapped. They go on for this share of that time.
_WARM_UP_SHARE = 0.3
# Importing, the quick data check, loading the weights, and the hooks' report.
_FIXED_SECONDS = 20.0
# The hooks, the log and the checkpoints, as a factor on a step.
_OVERHEAD = 1.05
_LEAST_ITERATIONS = 10


@dataclass(frozen=True)
class RunTime:
    """The seconds that a run takes.

    Attributes:
        step: Of one step, with the loading of its batch.
        rest: Of all else: starting, and scoring the validation split once.
        place: The device, and on a CPU the number of threads.
    """

    step: float
    rest: float
    place: str

    def iterations(self, minutes: float) -> int:
        """The steps that fit, or raise :class:`UserError` if those are too few to learn from."""
        count = int((60 * minutes - self.rest) / self.step)
        if count < _LEAST_ITERATIONS:
            least = math.ceil((self.rest + _LEAST_ITERATIONS * self.step) / 6) / 10
            raise UserError(f"--minutes {minutes:g} is too short. {self} Give over {least:.1f}.")
        return count - count % 10

    def __str__(self) -> str:
        return (
            f"On {self.place}, a step takes {self.step:.2g} s, and starting and scoring take "
            f"{self.rest:.0f} s."
        )


def time_run(cfg: Config, device: torch.device) -> RunTime:
    """Train an untrained copy of a config's model for some seconds, and score a few images."""
    cfg = copy.deepcopy(cfg)
    with scope_of(cfg), running_on(device), random_state_kept():
        start = time.perf_counter()
        loader = Runner.build_dataloader(cfg.train_dataloader, seed=0)
        scored = DATASETS.build(cfg.val_dataloader.dataset)
        model: Any = revert_sync_batchnorm(build_without_downloads(cfg.model)).to(device)
        if cfg.get("channels_last"):
            feed_channels_last(model)
        adapt_amp_to_cpu(cfg)
        # Each parameter's group would be logged.
        cfg.optim_wrapper.update(paramwise_cfg=None, constructor="DefaultOptimWrapperConstructor")
        optimizer = build_optim_wrapper(model, cfg.optim_wrapper)
        # Without its initial weights, a model may diverge at its learning rate.
        for group in optimizer.param_groups:
            group["lr"] = 0.0
        building = time.perf_counter() - start

        batches = iter(loader)
        model.train()
        step = _mean_seconds(lambda: model.train_step(next(batches), optimizer), _STEP_SECONDS)
        # A prime step spreads the images over the split, whose sizes may differ.
        items = (scored[index % len(scored)] for index in itertools.count(0, 7919))
        model.eval()
        with torch.no_grad():
            image = _mean_seconds(
                lambda: model.val_step(pseudo_collate([next(items)])), _SCORING_SECONDS
            )
    place = f"{torch.get_num_threads()} thread(s)" if device.type == "cpu" else str(device)
    rest = _FIXED_SECONDS + building + image * len(scored)
    return RunTime(_with_hooks(step, image, len(scored)), rest, place)


def _with_hooks(step: float, image: float, images: int) -> float:
    """A step's seconds in a run. Where an image is slow to score, the hook's sample counts most."""
    hook = ModelAccuracyHook()
    return max(_OVERHEAD * step, step + image * min(images, hook.images) / hook.interval)


def _mean_seconds(call: Callable[[], Any], seconds: float) -> float:
    _repeat(call, _WARM_UP_SHARE * seconds, _WARM_UP)
    return _repeat(call, seconds, _LEAST_CALLS)


def _repeat(call: Callable[[], Any], seconds: float, least: int) -> float:
    start, calls = time.perf_counter(), 0
    while calls < least or time.perf_counter() - start < seconds:
        _wait_for(call())
        calls += 1
    return (time.perf_counter() - start) / calls


def _wait_for(result: Any) -> None:
    """Read a step's loss, as the log does. Detections have been waited for already."""
    if isinstance(result, dict):
        float(result["loss"].detach())

"""Does following the profiler's first advice gain at least half of what it promised?

    python benchmarks/advice.py

Each config is a small S2ANet on generated scenes, made slow on purpose. It is trained under the
profiler, and then without hooks: as it is, and with the first advice given to ``--cfg-options``.
Those two take turns. It needs two free cores, and exits with 1 on a miss.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import cv2
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, TRANSFORMS
from mmengine.runner import Runner

from mmext import apis
from mmext.datasets import generate_scenes
from mmext.engine.amp import native_bfloat16
from mmext.engine.config_options import parse_cfg_options
from mmext.utils import format_table

WARM_UP = 2
FAST = {
    "channels_last": True,
    "optim_wrapper.type": "OptimWrapper",
    "train_dataloader.batch_size": 4,
    "train_dataloader.dataset.serialize_data": False,
    "param_scheduler": None,
    "val_dataloader": None,
    "val_evaluator": None,
    "val_cfg": None,
    "default_hooks.checkpoint.save_last": False,
    "log_level": "ERROR",
}
WIDE = {"model.backbone.base_channels": 64, "model.neck.in_channels": [64, 128, 256, 512]}


@TRANSFORMS.register_module()
class Blur:
    """A transform that keeps a core busy."""

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        until = time.thread_time() + 0.03
        while time.thread_time() < until:
            cv2.medianBlur(results["img"], 7)
        return results


def slow_configs(config: Path) -> dict[str, dict[str, Any]]:
    *steps, pack = apis.load_config(config).train_dataloader.dataset.pipeline
    # Where bfloat16 is fast it would be the first advice every time, so two have it already.
    amp = {"optim_wrapper.type": "AmpOptimWrapper"} if native_bfloat16() else {}
    return {
        "slow transform": {"train_dataloader.dataset.pipeline": [*steps, {"type": "Blur"}, pack]},
        "checkpointed": {**WIDE, **amp, "model.backbone.depth": 34, "model.backbone.with_cp": True},
        "float32, planar": {**WIDE, "channels_last": False},
    }


@HOOKS.register_module()
class Stopwatch(Hook):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())


def train(config: Path, options: dict[str, Any], iterations: int, hook: dict[str, Any]) -> Runner:
    settings = {**FAST, **options, "train_cfg.max_iters": iterations, "custom_hooks": [hook]}
    work_dir = tempfile.mkdtemp(dir=os.environ["MMEXT_DATA"])
    return apis.train(config, work_dir=work_dir, cfg_options=settings, device="cpu")


def first_advice(config: Path, options: dict[str, Any], iterations: int) -> dict[str, Any] | None:
    hook = {"type": "mmext.OpProfilerHook", "interval": 1, "torch_interval": 0, "report": False}
    path = Path(train(config, options, iterations, hook).log_dir, "advice.jsonl")
    lines = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    return next((line for line in lines if line["iter"] == lines[-1]["iter"]), None)


def iteration_ms(config: Path, options: dict[str, Any], iterations: int) -> float:
    """The mean from one iteration's end to the next, which includes the wait for data."""
    runner = train(config, options, iterations + WARM_UP, {"type": "Stopwatch"})
    [ends] = [hook.ends for hook in runner.hooks if isinstance(hook, Stopwatch)]
    return (ends[-1] - ends[WARM_UP - 1]) / iterations * 1e3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--iterations", type=int, default=8, help="of each run")
    parser.add_argument("--rounds", type=int, default=2, help="timed runs each way")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows, kept = [], True
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MMEXT_DATA"] = folder
        generate_scenes(Path(folder, "scenes/train"), 32, seed=0, size=160)
        config = apis.find_config("s2anet/s2anet_tiny_scenes.py")
        for name, slow in slow_configs(config).items():
            if (advice := first_advice(config, slow, args.iterations)) is None:
                rows.append([name, "none", "", "", "", "", "no"])
                kept = False
                continue
            followed = {**slow, **parse_cfg_options(advice["config"].split())}
            rounds = [
                [iteration_ms(config, options, args.iterations) for options in (slow, followed)]
                for _ in range(args.rounds)
            ]
            before, after = map(statistics.median, zip(*rounds, strict=True))
            promised, gained = advice["gain"], 1 - after / before
            kept &= (enough := gained >= promised / 2)
            figures = [f"{before:.0f}", f"{after:.0f}", f"{promised:.0%}", f"{gained:.0%}"]
            rows.append([name, advice["setting"], *figures, "yes" if enough else "no"])
    header = ["config", "first advice", "ms before", "ms after", "promised", "gained", "half"]
    print(format_table(header, rows, labels=2))
    return 0 if kept else 1


if __name__ == "__main__":
    sys.exit(main())

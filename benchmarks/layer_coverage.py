"""How much of a step the layers' profile explains, and whether its figures are right.

    python benchmarks/layer_coverage.py s2anet rtmdet-r oriented-rcnn dino --side 1024

Stock models need MMRotate. Each is trained from random weights on generated scenes, and every other
iteration is profiled. The backbone is timed alone after each iteration, so that both times see the
same load. Kept memory is counted again on the profiled steps by reading autograd's graph, which
takes torch 2.8 or later. The exit status is 1 if a figure is over 10% off.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.apis import load_config
from mmext.engine.runner import open_runner
from mmext.hooks.base.overhead import hook_overhead
from mmext.hooks.layer_tree import roll_up
from mmext.hooks.op_profiler.layer_scopes import tensors_in
from mmext.utils import format_table

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
from tests.ecosystem import data  # noqa: E402
from tests.ecosystem.families import Family  # noqa: E402

# A package, a config in it, and the side of that config's images.
STOCK = {
    "rtmdet-r": ("mmrotate", "rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py", 1024),
    "oriented-rcnn": ("mmrotate", "oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py", 1024),
    "dino": ("mmdet", "dino/dino-4scale_r50_8xb2-12e_coco.py", 640),
}


class Finished(Exception):
    """Leaves the training loop."""


class Witness(Hook):
    """Times the backbone alone, and counts what the graph holds."""

    priority = "LOWEST"

    def __init__(self, iterations: int) -> None:
        self.iterations = iterations
        self.alone_ms: dict[int, float] = {}
        self.graph_bytes: dict[int, int] = {}
        self.images = torch.empty(0)

    def before_train(self, runner: Runner) -> None:
        model, backward = runner.model, runner.optim_wrapper.backward
        model.backbone.register_forward_pre_hook(lambda _, args: setattr(self, "images", args[0]))

        def counted(loss: torch.Tensor, **kwargs: Any) -> None:
            with hook_overhead():
                self.graph_bytes[runner.iter + 1] = graph_bytes(loss, model)
            backward(loss, **kwargs)

        runner.optim_wrapper.backward = counted

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        backbone = runner.model.backbone
        start = now()
        maps = [level for level in backbone(self.images) if level.requires_grad]
        torch.autograd.backward(maps, [torch.ones_like(level) for level in maps])
        self.alone_ms[runner.iter + 1] = (now() - start) * 1e3
        backbone.zero_grad()
        if runner.iter + 1 == self.iterations:
            raise Finished


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def graph_bytes(loss: torch.Tensor, model: torch.nn.Module) -> int:
    """The storages that the nodes behind a loss hold, other than the model's own."""
    sizes: dict[int, int] = {}
    seen: set[Any] = {None}
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        for name in dir(node):
            if name.startswith("_raw_saved_"):
                saved = getattr(node, name)
                for one in saved if isinstance(saved, tuple | list) else [saved]:
                    # The profiler's hook packs a tensor into a tuple.
                    for tensor in tensors_in(getattr(one, "data", None)):
                        storage = tensor.untyped_storage()
                        sizes[storage.data_ptr()] = storage.nbytes()
    for weight in model.state_dict().values():
        sizes.pop(weight.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def config_of(name: str, side: int, folder: Path) -> Any:
    if name == "s2anet":
        family = Family("mmext", "", "", side / 1024, batch_size=1)
        cfg = load_config(ROOT / "configs/s2anet/s2anet_r50_dota.py", work_dir=folder / name)
        scenes = cfg.train_dataloader.dataset
        scenes.update(data_root="data/split_ss_dota", ann_file="trainval/annfiles")
        scenes.update(data_prefix={"img_path": "trainval/images"})
    else:
        package, config, full_side = STOCK[name]
        family = Family(package, config, "", side / full_side, batch_size=1)
        cfg = load_config(family.path, work_dir=folder / name)
    data.fit_to_data(cfg, family)
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = cfg.default_hooks.checkpoint = None
    profiler = {"interval": 2, "layer_interval": 1, "torch_interval": 0, "report": False}
    cfg.custom_hooks = [{"type": "mmext.OpProfilerHook", **profiler}]
    cfg.log_level = "ERROR"
    return cfg


def measure(name: str, side: int, samples: int, folder: Path) -> tuple[list[str], bool]:
    witness = Witness(2 * samples)
    with open_runner(config_of(name, side, folder)) as runner, suppress(Finished):
        runner.register_hook(witness)
        runner.train()
    lines = Path(runner.log_dir, "layer_profile.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines]
    figures = []
    for step in sorted({record["iter"] for record in records}):
        of_step = [record for record in records if record["iter"] == step]
        model, step_ms = roll_up(of_step), of_step[0]["step_ms"]
        (backbone,) = (part for part in model.children if part.name == "backbone")
        named = (model.ms - model.own_ms) / step_ms
        kept = model.saved_bytes / witness.graph_bytes[step]
        figures.append((step_ms, named, backbone.ms / witness.alone_ms[step], kept))
    step_ms, named, timed, kept = map(statistics.median, zip(*figures, strict=True))
    row = [name, f"{step_ms:.0f}", f"{named:.1%}", f"{timed:.3f}", f"{kept:.3f}"]
    print(*row, file=sys.stderr, flush=True)  # The large models take minutes.
    return row, all(abs(ratio - 1) <= 0.1 for ratio in (named, timed, kept))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", choices=["s2anet", *STOCK])
    parser.add_argument("--side", type=int, default=1024, help="about the images' size")
    parser.add_argument("--samples", type=int, default=5, help="profiled iterations")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for one thread on a busy machine: count CPU time"
    )
    args = parser.parse_args()
    if args.cpu_time:
        time.perf_counter = time.thread_time
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # The stock configs name their data from here.
        data.write_data(Path(folder))
        results = [measure(name, args.side, args.samples, Path(folder)) for name in args.models]
        os.chdir(ROOT)
    header = ["model", "step ms", "in named rows", "backbone / alone", "kept / graph's"]
    print(format_table(header, [row for row, _ in results], labels=1))
    return int(not all(passed for _, passed in results))


if __name__ == "__main__":
    sys.exit(main())

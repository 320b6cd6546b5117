"""Train a small OBBNet on generated scenes, with a heading for ships and trucks and without."""

import argparse
import tempfile
import time
from pathlib import Path

from mmext import apis
from mmext.datasets import generate_scenes

# Three stages of a pretrained ResNet-18, of which the first is frozen.
CONFIG = """
_base_ = [
    "mmext::_base_/models/obbnet_r18.py",
    "mmext::_base_/datasets/scenes.py",
    "mmext::_base_/short_run.py",
]
model = dict(
    backbone=dict(out_indices=(1, 2), frozen_stages=1),
    neck=dict(in_channels=[128, 256]),
    bbox_head=dict(num_classes=3, strides=[8, 16], heading={heading}),
    train_cfg=dict(assigner=dict(min_size=16)),
)
load = [dict(type="mmext.LoadImage"), dict(type="mmext.LoadRotatedAnnotations", front_side={side})]
crop = dict(type="mmext.RandomRotatedCrop", crop_size=96, object_prob=0.9, border_value=90)
pack = dict(type="PackDetInputs")
root = {root!r}
train_dataloader = dict(batch_size=8, dataset=dict(data_root=root, pipeline=[*load, crop, pack]))
val_dataloader = test_dataloader = dict(dataset=dict(data_root=root, pipeline=[*load, pack]))
# One missed object costs a class 0.09 of the 11-point AP, so the area under the curve is given too.
val_evaluator = test_evaluator = [
    dict(type="mmext.DOTAMetric", eval_mode=mode, prefix=mode) for mode in ("11points", "area")
]
train_cfg = dict(max_iters={iterations}, val_interval={iterations})
randomness = dict(seed={seed})
channels_last = True
custom_hooks = []
log_level = "WARNING"
"""
RUNS: dict[str, dict[str, object]] = {
    "with": {"heading": [0, 1], "side": 1},
    "without": {"heading": False, "side": None},
}


def score(root: Path, name: str, iterations: int, seed: int) -> dict[str, float]:
    config = root / f"{name}.py"
    config.write_text(CONFIG.format(root=str(root), iterations=iterations, seed=seed, **RUNS[name]))
    scalars = apis.train(config, work_dir=root / name).message_hub.log_scalars
    wanted = ("val/11points/", "val/area/AP50")
    return {key[4:]: one.current() for key, one in scalars.items() if key.startswith(wanted)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the scenes, configs and models here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = args.out or Path(folder)
        generate_scenes(root / "train", 600, seed=0, heading=True)
        generate_scenes(root / "val", 100, seed=1, heading=True)
        for name in RUNS:
            start = time.process_time()
            metrics = score(root, name, args.iterations, args.seed)
            print(f"{name} heading, in {time.process_time() - start:.0f} s of CPU:")
            for key, value in metrics.items():
                print(f"  {key:<30}{value:8.3f}", flush=True)


if __name__ == "__main__":
    main()

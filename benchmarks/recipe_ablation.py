"""The recipe's ablation: short runs on HIT-UAV, scored on flights that are held out of ``train``.

    OMP_NUM_THREADS=1 python benchmarks/recipe_ablation.py DATA/hit-uav WORK [VARIANT ...]

Each variant is the config that check-data writes, with a change. Those whose steps cost
more or less get as many as take the recipe's time. Those named ``last-...`` train twice as long,
and are scored on the last four flights. The others are scored on four flights from all over.
"""

import argparse
import re
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mmext.apis import check_data, train
from mmext.registry import TRANSFORMS

# A frame's name starts with day or night, and the altitude.
HELD_OUT = ("0_60_", "0_80_", "1_90_", "1_110_")
# It ends with the frame's number, which counts on through the flights.
FIRST_OF_THE_LAST = 6960
CLASSES = ("car", "bicycle", "person")
STEPS = 1000
PIPELINE = "train_dataloader.dataset.dataset.pipeline"
CROP = f"{PIPELINE}.2"
# What check-data chooses with the held-out flights counted in, but for a narrower range of scales
# and more padding.
WHOLE_SPLIT = {
    f"{CROP}.scale_range": (0.667, 1.11),
    f"{CROP}.class_weights": (1.3, 1.0, 3.0, 2.6),
    "val_dataloader.dataset.pipeline.1.scale_factor": 0.89,
    "model.data_preprocessor.pad_size_divisor": 32,
}


def s2anet(rotations: int = 8, align: bool = True) -> dict[str, Any]:
    """S2ANet's two heads on the recipe's backbone, neck, assigner and losses."""
    head = {
        "num_classes": 4,
        "in_channels": 64,
        "feat_channels": 64,
        "stacked_convs": 1,
        "norm_cfg": {"type": "GN", "num_groups": 8},
        "bbox_coder": {"type": "mmext.DeltaXYWHTRBBoxCoder", "angle_version": "le135"},
        "loss_cls": {"type": "QualityFocalLoss", "use_sigmoid": True, "loss_weight": 2.0},
        "loss_bbox": {"type": "mmext.ProbIoULoss", "loss_weight": 3.0},
        "reg_decoded_bbox": True,
    }
    anchors = {"type": "mmext.RotatedAnchorGenerator", "strides": [4, 8, 16]}
    aligning = {"type": "mmext.AlignConv", "strides": [4, 8, 16], "align": align}
    return {
        "type": "mmext.S2ANet",
        "bbox_head_init": {"type": "mmext.S2AHead", "anchor_generator": anchors, **head},
        "bbox_head_refine": {
            "type": "mmext.S2ARefineHead",
            "frm_cfg": aligning,
            "rotations": rotations,
            **head,
        },
    }


@TRANSFORMS.register_module()
class VaryTones:
    """In place of PhotoMetricDistortion: inversion, gamma, contrast, sharpness and noise."""

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        draw, image = np.random.uniform, results["img"] / np.float32(255)
        image = (1 - image if draw() < 0.25 else image) ** np.exp(draw(-0.4, 0.4))
        image = (image - image.mean()) * np.exp(draw(-0.7, 0.6)) + image.mean() + draw(-0.15, 0.15)
        if draw() < 0.5:
            image += draw(-1, 1) * (image - cv2.GaussianBlur(image, (0, 0), 1.0))
        if draw() < 0.3:
            image += np.random.randn(*image.shape[:2], 1) * draw(0, 0.02)
        return results | {"img": (255 * image.clip(0, 1)).astype(np.float32)}


WIDE = {f"{CROP}.scale_range": (0.56, 1.34)}
SLOW_BACKBONE = {"optim_wrapper.paramwise_cfg.custom_keys": {"backbone": {"lr_mult": 0.3}}}
MAX_IOU = {"type": "mmext.MaxIoUAssigner", "pos_iou_thr": 0.35, "neg_iou_thr": 0.3}
MAX_IOU |= {"_delete_": True, "iou_calculator": {"type": "mmext.RBboxOverlaps2D"}}
STRIDE_8 = {
    "model.backbone.out_indices": (1, 2),
    "model.neck.in_channels": [128, 256],
    "model.bbox_head.strides": [8, 16],
    "model.train_cfg.assigner.min_size": 20,
}
FULL_SCALE = {
    f"{CROP}.scale_range": (0.75, 1.25),
    f"{CROP}.object_prob": 0.85,
    "val_dataloader.dataset.pipeline.1.scale_factor": 1.0,
}
VARIANTS: dict[str, tuple[int, dict[str, Any]]] = {
    "narrow": (STEPS, {}),
    "max-iou": (STEPS, {"model.train_cfg.assigner": MAX_IOU}),
    "iou-loss": (
        STEPS,
        {
            "model.bbox_head.loss_bbox": {
                "type": "mmext.RotatedIoULoss",
                "mode": "linear",
                "loss_weight": 3.0,
            }
        },
    ),
    "stride-8": (1250, STRIDE_8),
    "no-upright": (STEPS, {f"{CROP}.upright_below": 0, f"{CROP}.min_visible": 0.6}),
    "more-background": (STEPS, {f"{CROP}.object_prob": 0.65}),
    "full-scale": (STEPS, FULL_SCALE),
    "no-class-weights": (
        STEPS,
        FULL_SCALE | {f"{CROP}.class_weights": None, f"{CROP}.object_prob": 0.7},
    ),
    "no-stride-16": (
        STEPS,
        FULL_SCALE | {"model.neck.num_outs": 2, "model.bbox_head.strides": [4, 8]},
    ),
    "double-lr": (STEPS, FULL_SCALE | {"optim_wrapper.optimizer.lr": 4e-3}),
    "s2anet": (520, s2anet()),
    "s2anet-no-orconv": (520, s2anet(rotations=1)),
    "s2anet-no-align": (520, s2anet(align=False)),
    "last-narrow": (2 * STEPS, {}),
    "last-wide": (2 * STEPS, WIDE),
    "last-wide-turned": (2 * STEPS, WIDE | {f"{CROP}.rotate_prob": 0.6}),
    "last-slow-backbone": (2 * STEPS, SLOW_BACKBONE),
    "last-tones": (2 * STEPS, {f"{PIPELINE}.3": {"type": "mmext.VaryTones"}}),
}


def written_config(source: Path, work: Path, last: bool) -> Path:
    """Link the frames into a new split, and give the config for it."""
    folder = work / ("last" if last else "mixed")
    root, config = folder / "data", folder / "written.py"
    if config.exists():
        return config
    for file in sorted((source / "train").glob("*/*")):
        number = int(file.stem.rpartition("_")[2])
        held_out = number >= FIRST_OF_THE_LAST if last else file.name.startswith(HELD_OUT)
        link = root / ("val" if held_out else "train") / file.parent.name
        link.mkdir(parents=True, exist_ok=True)
        (link / file.name).symlink_to(file.resolve())
    check_data(root, write_config=config, sheet=root.with_suffix(".jpg"), device="cpu")
    return config


def run(config: Path, name: str) -> str:
    steps, options = VARIANTS[name]
    if name.startswith("s2anet"):
        stages = "dict.fromkeys(('init', 'refine'), _base_.model.pop('train_cfg'))"
        text = f"_base_ = {str(config)!r}\ndel _base_.model.bbox_head\n"
        config = config.with_name(f"{name}.py")
        config.write_text(f"{text}model = dict({options!r}, train_cfg={stages})\n")
        options = {}
    # The average reaches back a tenth of the run, as the recipe's does in half an hour.
    average = {"type": "EMAHook", "momentum": 40 / steps, "interval": 4, "update_buffers": True}
    options = options | {"train_cfg.max_iters": steps, "train_cfg.val_interval": steps}
    options = {"custom_hooks": [average], **WHOLE_SPLIT, **options}
    start = time.process_time()
    runner = train(config, work_dir=config.with_name(name), cfg_options=options, device="cpu")
    spent = (time.process_time() - start) / 60
    found = dict(re.findall(r"dota/(\w+)_AP50: (\S+)", Path(runner.logger.log_file).read_text()))
    scores = [float(found[one]) for one in CLASSES]
    cells = [f"{score:.3f}" for score in (*scores, sum(scores) / len(scores))]
    return f"| {name} | {steps} | {spent:.1f} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS), help=", ".join(VARIANTS))
    args = parser.parse_args()
    rows = [
        run(written_config(args.data, args.work.resolve(), name.startswith("last-")), name)
        for name in args.variants
    ]
    print(f"| Variant | Steps | CPU minutes | {' | '.join(CLASSES)} | Mean |", *rows, sep="\n")


if __name__ == "__main__":
    main()

"""Time MMRotate's own models with and without ``accelerate_model``, interleaved in one process.

Both sides have the published config, the same weights and the same batch, in float32. Results are
compared first, and a difference is an error. With ``--compiled``, under a Python that has a
compiled MMCV, the untouched side runs on that, and the other as ``--accelerate`` would run it.
"""

import argparse
import copy
import functools
import importlib.util
import math
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from s2anet_trial import Record, prepare
from whole_model import (
    in_turns,
    infer,
    positive,
    settling_norms,
    standardise,
    table_row,
    trainer,
)

from mmext.compat import accelerate, mend
from mmext.engine import accelerate_model


@dataclass(frozen=True)
class Stock:
    """A config of MMRotate's, and the least ratios for a training step and for inference.

    ``outputs`` has the deviation to give each output layer, in the order in which they act. The
    last gives the detections' scores. A ``*`` stands for each level's own layer.
    """

    title: str
    config: str
    goals: tuple[float, float]
    outputs: dict[str, float]


MODELS = {
    "s2anet": Stock(
        "S2ANet",
        "s2anet/s2anet-le135_r50_fpn_1x_dota.py",
        (1.5, 1.5),
        {
            "bbox_head_init.retina_reg": 0.2,
            "bbox_head_refine.0.retina_reg": 0.05,
            "bbox_head_refine.0.retina_cls": 1,
        },
    ),
    "oriented_rcnn": Stock(
        "Oriented R-CNN",
        "oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py",
        (1.5, 1.5),
        {"rpn_head.rpn_cls": 1, "rpn_head.rpn_reg": 0.2, "roi_head.bbox_head.fc_cls": 1},
    ),
    "rtmdet": Stock(
        "RTMDet-R-tiny",
        "rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py",
        (1.3, 1.5),
        {"bbox_head.rtm_reg.*": 0.5, "bbox_head.rtm_ang.*": 0.5, "bbox_head.rtm_cls.*": 1},
    ),
}
STEPS = {"train": "training step", "infer": "inference"}
COMPILED_GOALS = {("s2anet", "train"): 3.5}


@torch.no_grad()
def build(stock: Stock, images: list[Record], candidates: int) -> tuple[Any, Any]:
    """Give the config and its model, with the statistics of trained weights."""
    from mmengine import Config, init_default_scope
    from mmengine.model import revert_sync_batchnorm
    from mmrotate.registry import MODELS
    from mmrotate.structures import RotatedBoxes

    package = Path(importlib.util.find_spec("mmrotate").origin).parent  # type: ignore[arg-type, union-attr]
    config = Config.fromfile(package / ".mim/configs" / stock.config)
    config.model.backbone.init_cfg = None
    init_default_scope("mmrotate")
    model = revert_sync_batchnorm(MODELS.build(config.model))
    data = prepare(model, images, RotatedBoxes)
    layers = {
        layer: deviation
        for name, layer in model.named_modules()
        for pattern, deviation in stock.outputs.items()
        if fnmatch(name, pattern)
    }
    *_, last = stock.outputs
    classifiers = [layer for name, layer in model.named_modules() if fnmatch(name, last)]
    with settling_norms(model):
        features = model.extract_feat(data["inputs"])
        model.extract_feat = lambda inputs: features
        outputs = outputs_of(model, data, layers)
    for layer in layers:
        standardise(layer, outputs[layer], layers[layer])
    # The new boxes change what the classifier sees.
    outputs = outputs_of(model, data, classifiers)
    logits = torch.cat([standardise(c, outputs[c], 1).flatten() for c in classifiers])
    del model.extract_feat
    if hasattr(model, "roi_head"):
        count = len(classifiers[0].bias)
        # Against a background that outweighs all classes, a softmax is about a sigmoid.
        classifiers[0].weight[-1] = 0
        logits = logits.view(count, -1)[:-1].flatten()
    edge = logits.topk(candidates * len(images) + 1).values[-2:].mean()
    threshold = model.test_cfg.get("rcnn", model.test_cfg)["score_thr"]
    for layer in classifiers:
        layer.bias += math.log(threshold / (1 - threshold)) - edge
    if hasattr(model, "roi_head"):
        classifiers[0].bias[-1] = 0
    return config, model


def outputs_of(model: Any, data: Record, layers: Any) -> dict[Any, list[torch.Tensor]]:
    """What these layers give, call by call, as the model predicts."""
    outputs = defaultdict(list)
    with ExitStack() as hooks:
        for layer in layers:
            hooks.push(layer.register_forward_hook(lambda m, _, y: outputs[m].append(y)))
        model(**copy.deepcopy(data), mode="predict")
    return outputs


def require_agreement(step: str, theirs: Any, ours: Any) -> None:
    """Compare two whole runs, beyond ``accelerate_model``'s own check of each stage and gradient.

    Here a tie or a last bit may tip a proposal or an anchor, and with it a random sample.
    """
    from mmdet.structures.bbox import get_box_tensor
    from s2anet_parity import detection_gaps, gap

    if step == "train":
        losses = [{k: v.detach() for k, v in run.items() if "loss" in k} for run in (theirs, ours)]
        gaps, limits = {"Losses": gap(*losses)}, {"Losses": 0.02}
    else:
        found = [[sample.pred_instances for sample in run] for run in (theirs, ours)]
        found = [[(get_box_tensor(d.bboxes), d.scores, d.labels) for d in run] for run in found]
        count = sum(len(scores) for _, scores, _ in found[0])
        gaps = {"Detections": count, **detection_gaps(*found)}
        limits = {"Unmatched detections": count // 100, "Scores": 1e-3}
    print(
        f"  {STEPS[step]}:", *(f"{name} {value:.3g};" for name, value in gaps.items()), flush=True
    )
    faults = [name for name, limit in limits.items() if not gaps[name] <= limit]
    if faults or gaps.get("Detections") == 0:
        sys.exit(f"The two sides differ in: {'; '.join(faults) or 'nothing, but detect nothing'}.")


def on_own_operators(call: Callable[[], Any]) -> Any:
    with accelerate():
        return call()


def seeded(call: Callable[[], Any]) -> Any:
    torch.manual_seed(0)
    return call()


def time_model(name: str, images: list[Record], args: argparse.Namespace) -> list[str]:
    from mmrotate.structures import RotatedBoxes

    stock = MODELS[name]
    config, plain = seeded(functools.partial(build, stock, images, args.candidates))
    fast = copy.deepcopy(plain)
    acceleration = accelerate_model(fast, skip=args.skip)
    print(f"{stock.title}, with {', '.join(acceleration.applied)}.", flush=True)
    rows = []
    # Inference comes first, since a training step moves the norms' statistics.
    for step in sorted(args.steps):
        if args.compiled and (name, step) == ("rtmdet", "train"):
            print("  A compiled MMCV cannot train it on a CPU.")
            continue
        calls: list[Callable[[], Any]] = [
            trainer(model, RotatedBoxes, config, images)
            if step == "train"
            else functools.partial(infer, model, RotatedBoxes, images)
            for model in (plain, fast)
        ]
        if args.compiled:
            calls[1] = functools.partial(on_own_operators, calls[1])
        # MMCV's IoU kernel breaks an object's ties between anchors by its rounding errors.
        with accelerate(["box_iou_rotated"]):
            require_agreement(step, *map(seeded, calls))
        if acceleration.left_out:
            sys.exit(f"accelerate_model left out: {acceleration.left_out}")
        clock = time.process_time if args.cpu_time else time.perf_counter
        times = in_turns(calls, args.rounds, torch.device("cpu"), clock)
        goal = COMPILED_GOALS.get((name, step)) if args.compiled else stock.goals[step == "infer"]
        rows.append(table_row(f"{stock.title}, {STEPS[step]}", times, goal))
    return rows


def batch(size: int, objects: int) -> list[Record]:
    from s2anet_parity import scenes

    with tempfile.TemporaryDirectory() as folder:
        images = scenes(Path(folder), size)
    return [{**one, **{key: one[key][:objects] for key in ("boxes", "labels")}} for one in images]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    for flag, default, meaning in [
        ("--size", 512, "the side of the two images"),
        ("--objects", 20, "the most objects in an image"),
        ("--candidates", 500, "scores above the threshold in an image"),
        ("--rounds", 3, "turns of each side"),
        ("--threads", 2, "torch's threads"),
    ]:
        parser.add_argument(flag, type=positive, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--skip", nargs="+", default=[], help="measures to leave out")
    parser.add_argument("--compiled", action="store_true", help="compare with a compiled MMCV")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    args = parser.parse_args()

    mend()
    import mmcv.ops
    from mmengine import MMLogger

    if args.compiled == ("mmext" in mmcv.ops.get_compiler_version()):
        parser.error("give --compiled under a Python that has a compiled MMCV, and only there")
    MMLogger.get_instance("stock_models", log_level="ERROR")
    warnings.filterwarnings("ignore", module=r"(mmdet|torch)\.")  # They use deprecated calls.
    torch.set_num_threads(args.threads)
    images = batch(args.size, args.objects)
    operators = f"MMCV {mmcv.__version__}" if args.compiled else "mmext's operators"
    print(f"torch {torch.__version__}, {args.threads} threads. The untouched side has {operators}.")
    print(f"2 images of {args.size} px with {sum(len(one['labels']) for one in images)} objects.")
    rows = [row for name in args.models for row in time_model(name, images, args)]
    print("\n| | Untouched, s | Accelerated, s | Ratio | Goal |\n| --- |" + " ---: |" * 4)
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()

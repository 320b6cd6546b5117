"""Time mmext's S2ANet and rotated mAP against MMRotate's, interleaved in one process.

Run ``PEER_PYTHON benchmarks/whole_model.py`` with mmext on the path. PEER_PYTHON has MMRotate 1.x
and a compiled MMCV, so both sides use the same torch and BLAS. Each runs its published ResNet-50
config, on the same weights and batch. Results are compared first, and a difference is an error.
MMRotate's mAP runs in threads, so it does not pay for starting workers, and the faster of one
thread and several counts. With ``--allow-lite``, MMRotate may run on mmcv-lite, and so on mmext's
operators. That compares the models' own code.
"""

import argparse
import functools
import importlib.util
import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from map_parity import mmrotate_arguments
from s2anet_trial import BranchRecorder, Record, assignments, prepare, samples_of

from mmext.compat import mend
from mmext.utils import UserError, atomic_write
from mmext.utils.devices import usable_device

GOALS: dict[str, dict[str, float]] = {
    "cpu": {"Training step": 3, "Inference": 2, "Rotated mAP": 20},
    "cuda": {"Training step": 1.5},
}
# A GPU's first steps choose cuDNN's algorithms, load kernels and fill the allocator.
GPU_WARM_UP = 3
CLASSES = 15


def build_models(winograd: bool | None, device: torch.device) -> list[tuple[Any, type, Any]]:
    """Give the model, box type and config of MMRotate and of mmext."""
    from mmengine import Config, init_default_scope
    from mmengine.registry import MODELS
    from mmrotate.structures import RotatedBoxes as TheirBoxes
    from mmrotate.utils import register_all_modules
    from s2anet_parity import RECIPES

    from mmext.apis import find_config, load_config
    from mmext.models.layout import feed_channels_last
    from mmext.structures import RotatedBoxes

    register_all_modules(init_default_scope=False)
    package = Path(importlib.util.find_spec("mmrotate").origin).parent  # type: ignore[arg-type, union-attr]
    theirs = Config.fromfile(package / ".mim/configs/s2anet" / RECIPES["le135"])
    ours = load_config(find_config("s2anet/s2anet_r50_dota.py"))
    ours.model.winograd = winograd
    sides = []
    for config, box_type in ((theirs, TheirBoxes), (ours, RotatedBoxes)):
        config.model.backbone.init_cfg = None
        init_default_scope(config.default_scope)
        model = MODELS.build(config.model).to(device)
        if config.get("channels_last"):
            feed_channels_last(model)
        sides.append((model, box_type, config))
    return sides


@contextmanager
def settling_norms(model: Any) -> Iterator[None]:
    """Initialise a model, and have its batch norms keep the statistics of the block's batch."""
    model.init_weights()
    model.eval()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.train().momentum = 1.0
            module.weight.fill_(0.2 if name.endswith("bn3") else 1)
    yield
    model.eval()


def standardise(layer: Any, outputs: list[torch.Tensor], deviation: float) -> torch.Tensor:
    """Give each channel of a layer's outputs a mean of 0 and this deviation, and return them."""
    values = torch.cat([output.transpose(0, 1).flatten(1) for output in outputs], dim=1)
    factor, mean = deviation / values.std(dim=1), values.mean(dim=1)
    layer.weight.transpose(0, -1).mul_(factor)
    layer.bias.sub_(mean).mul_(factor)
    return (values - mean[:, None]) * factor[:, None]


@torch.no_grad()
def calibrate(model: Any, data: Record, candidates: int) -> None:
    """Give random weights the statistics of trained ones, which set the work after the network.

    Features are normalised, boxes vary in shape and angle, and an image has about ``candidates``
    scores above the threshold.
    """
    with settling_norms(model):
        features = model.extract_feat(data["inputs"])
    first, last = model.bbox_head_init, model.bbox_head_refine[0]
    standardise(first.retina_reg, first.regress(features), 0.2)
    rois = first.refine_bboxes(first.regress(features))
    scores, deltas = last(last.feature_refine(features, rois))
    standardise(last.retina_reg, deltas, 0.05)
    logits = standardise(last.retina_cls, scores, 1.0).flatten()
    edge = logits.topk(min(candidates * len(rois) + 1, len(logits))).values[-2:].mean()
    threshold = model.test_cfg["score_thr"]
    last.retina_cls.bias += math.log(threshold / (1 - threshold)) - edge


def outcome(model: Any, box_type: type, images: list[Record], lead: Record | None) -> Record:
    """Run a batch. Rounding decides ties and ReLU branches, so training follows the lead's."""
    from mmdet.structures.bbox import get_box_tensor

    model.train()
    data = prepare(model, images, box_type)
    matches, branches = (lead["assigned"], lead["branches"]) if lead else (None, None)
    with assignments(model, matches) as assigned, BranchRecorder(model, branches) as recorder:
        total, losses = model.parse_losses(model(**data, mode="loss"))
    total.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    model.zero_grad()
    found = [sample.pred_instances.to("cpu") for sample in infer(model, box_type, images)]
    return {
        "losses": {name: loss.detach() for name, loss in losses.items()},
        "gradients": gradients,
        "assigned": assigned,
        "branches": recorder.taken,
        "pinning_change": recorder.largest_change,
        "detections": [(get_box_tensor(d.bboxes), d.scores, d.labels) for d in found],
    }


def require_agreement(theirs: Record, ours: Record) -> None:
    """Print the differences. Rounding may tip one detection in a hundred over a threshold."""
    from s2anet_parity import LIMITS, detection_gaps, gap, reassigned

    count = sum(len(scores) for _, scores, _ in theirs["detections"])
    matches = zip(theirs["assigned"], ours["assigned"], strict=True)
    gaps = {
        "Losses": gap(theirs["losses"], ours["losses"]),
        "Gradients, same ReLU branches": gap(theirs["gradients"], ours["gradients"]),
        "Change by forcing the branches": ours["pinning_change"],
        "Anchors assigned otherwise, no tie": sum(reassigned(*pair)[1] for pair in matches),
        **detection_gaps(theirs["detections"], ours["detections"]),
    }
    limits = {**LIMITS, "Unmatched detections": count // 100}
    print(f"{count} detections. Differences:", *(f"{k} {v:.2g};" for k, v in gaps.items()))
    if faults := [name for name, value in gaps.items() if not value <= limits[name]]:
        sys.exit(f"The two models differ in: {'; '.join(faults)}.")


@torch.no_grad()
def infer(model: Any, box_type: type, images: list[Record]) -> list[Any]:
    if model.training:
        model.eval()
    return model.test_step(samples_of(images, box_type))


def trainer(model: Any, box_type: type, config: Any, images: list[Record]) -> Callable[[], Any]:
    """Give the config's whole step. At a learning rate of 0, every round has the same work."""
    from mmengine.optim import build_optim_wrapper

    config.optim_wrapper.optimizer.lr = 0.0
    wrapper = build_optim_wrapper(model, config.optim_wrapper)
    return lambda: model.train().train_step(samples_of(images, box_type), wrapper)


def time_models(args: argparse.Namespace) -> dict[str, list[list[float]]]:
    from s2anet_parity import scenes

    with tempfile.TemporaryDirectory() as folder:
        images = scenes(Path(folder), args.size)
    for image in images:
        image.update({key: image[key][: args.objects] for key in ("boxes", "labels")})
    sides = build_models({"auto": None, "on": True, "off": False}[args.winograd], args.device)
    (their_model, their_boxes, _), (model, boxes, _) = sides
    calibrate(model, prepare(model, images, boxes), args.candidates)
    their_model.load_state_dict(model.state_dict())
    print(
        f"2 images of {args.size} px with {sum(len(image['labels']) for image in images)} objects "
        f"and {2 * args.candidates} candidates for NMS. mmext's layer kernels: {model.winograd}.",
        flush=True,
    )
    # cuDNN's TF32 and its Winograd and FFT convolutions round more than the limits allow.
    with torch.backends.cudnn.flags(enabled=False):
        lead = outcome(their_model, their_boxes, images, None)
        require_agreement(lead, outcome(model, boxes, images, lead))
    del lead
    inferences = [functools.partial(infer, side[0], side[1], images) for side in sides]
    return {
        "Training step": in_turns(
            [trainer(*side, images) for side in sides], args.rounds, args.device
        ),
        "Inference": in_turns(inferences, args.rounds, args.device),
    }


def detected_scenes(detections: int) -> list[Any]:
    """Make images of 30 objects in 3 classes, and 200 detections, half of them near an object."""
    from mmext.evaluation import Detections, GroundTruth

    rng = np.random.default_rng(0)
    # MMRotate ranks equal scores in no set order.
    scores = (rng.permutation(detections) / detections).astype(np.float32)
    images = []
    for part in np.array_split(scores, max(detections // 200, 1)):
        boxes = rng.uniform((0, 0, 24, 8, -0.78), (1024, 1024, 128, 24, 2.35), (30 + len(part), 5))
        labels = rng.choice(rng.choice(CLASSES, 3, replace=False), len(boxes))
        near = np.flatnonzero(rng.random(len(part)) < part)
        picks = rng.integers(30, size=len(near))
        boxes[30 + near] = boxes[picks] + rng.normal(0, (2, 2, 3, 1, 0.05), (len(near), 5))
        labels[30 + near] = labels[picks]
        boxes = boxes.astype(np.float32)
        truth = GroundTruth(boxes[:30], labels[:30], np.arange(30) >= 28)
        images.append((Detections(boxes[30:], labels[30:], part), truth))
    return images


def time_map(args: argparse.Namespace) -> dict[str, list[list[float]]]:
    from mmrotate.evaluation.functional import mean_ap

    from mmext.evaluation import score_detections

    images = detected_scenes(args.detections)
    by_class, annotations = mmrotate_arguments(images, CLASSES)

    def theirs(workers: int = 1) -> list[Any]:
        return mean_ap.eval_rbbox_map(by_class, annotations, logger="silent", nproc=workers)[1]

    def ours() -> list[Any]:
        return score_detections(images, CLASSES)[0]

    pairs = [(a["ap"], b.ap) for a, b in zip(theirs(), ours(), strict=True) if b.objects]
    expected, found = np.array(pairs).T
    gap = np.abs(expected - found).max()
    print(
        f"{args.detections} detections: mAP {found.mean():.4f}, APs within {gap:.1e}.", flush=True
    )
    if not gap <= 1e-4:
        sys.exit("The two mAPs differ.")
    cpu = torch.device("cpu")
    *peers, own = in_turns([theirs, lambda: theirs(args.threads), ours], args.rounds, cpu)
    return {"Rotated mAP": [min(peers, key=statistics.median), own]}


def in_turns(
    calls: Sequence[Callable[[], Any]],
    rounds: int,
    device: torch.device,
    clock: Callable[[], float] = time.perf_counter,
) -> list[list[float]]:
    """Give each call's seconds in each round, until the device has finished its work."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + GPU_WARM_UP * (device.type == "cuda")):
        for call, seconds in zip(calls, times, strict=True):
            start = clock()
            call()
            torch.get_device_module(device).synchronize()
            seconds.append(clock() - start)
    return [seconds[-rounds:] for seconds in times]


def table_row(name: str, sides: list[list[float]], goal: float | None) -> str:
    """Give two sides' medians with their spreads, and their ratio, as Markdown."""
    medians = [statistics.median(times) for times in sides]
    cells = [
        f"{median:.3g}" + f" ± {np.ptp(times) / 2 / median:.0%}" * (len(times) > 1)
        for median, times in zip(medians, sides, strict=True)
    ]
    return f"| {' | '.join([name, *cells])} | {medians[0] / medians[1]:.2f} | {goal or ''} |"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default, meaning in [
        ("--size", 512, "the side of the two images"),
        ("--objects", 20, "the most objects in an image"),
        ("--candidates", 500, "scores above the threshold in an image"),
        ("--detections", 100_000, "for the mAP"),
        ("--rounds", 3, "turns of each side"),
        ("--threads", 2, "torch's threads, and MMRotate's workers"),
    ]:
        parser.add_argument(flag, type=positive, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--winograd", choices=["auto", "on", "off"], default="auto")
    parser.add_argument("--only", choices=["model", "map"])
    parser.add_argument("--device", choices=GOALS, default="cpu", help="for the models")
    parser.add_argument("--allow-lite", action="store_true", help="do without a compiled MMCV")
    parser.add_argument("--out", type=Path, help="a file for each round's seconds, as JSON")
    args = parser.parse_args()
    try:
        args.device = usable_device(args.device)
    except UserError as error:
        parser.error(str(error))

    mend()
    import mmcv.ops
    from mmengine import MMLogger

    lite = "mmext" in mmcv.ops.get_compiler_version()
    if (lite and not args.allow_lite) or not importlib.util.find_spec("mmrotate"):
        sys.exit(f"{sys.executable} lacks MMRotate or a compiled MMCV. Use one that has both.")
    MMLogger.get_instance("whole_model", log_level="ERROR")
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    operators = "mmext's operators" if lite else f"MMCV {mmcv.__version__}"
    print(f"torch {torch.__version__} on {args.device}, {args.threads} threads.")
    print(f"MMRotate runs on {operators}.")
    rows = {} if args.only == "map" else time_models(args)
    rows |= {} if args.only == "model" else time_map(args)
    goals = GOALS[args.device.type]
    if args.out:
        named = {n: {"mmrotate": a, "mmext": b, "goal": goals.get(n)} for n, (a, b) in rows.items()}
        with atomic_write(args.out) as partial:
            partial.write_text(json.dumps({"operators": operators, "rows": named}))

    print("\n| | MMRotate, s | mmext, s | Ratio | Goal |\n| --- |" + " ---: |" * 4)
    for name, sides in rows.items():
        print(table_row(name, sides, goals.get(name)))


if __name__ == "__main__":
    main()

"""Compare mmext's S2ANet with MMRotate's on equal weights and one batch, in a Markdown table.

``python benchmarks/s2anet_parity.py [PEER_PYTHON]`` needs MMRotate 1.x beside mmcv-lite and mmext.
PEER_PYTHON is an interpreter with MMRotate and a compiled MMCV. The weights come from a short
training run, and travel to MMRotate and back as checkpoint files. A gap over a limit is an error.
Gradients are compared with every side on the same branch of each ReLU and maximum.
"""

import argparse
import itertools
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import cv2
import torch
from mmengine import MMLogger, init_default_scope
from s2anet_trial import Record, measure, prepare
from torch import Tensor

from mmext import ops
from mmext.apis import find_config, load_config
from mmext.datasets import SCENE_CLASSES, generate_scenes
from mmext.engine.checkpoint.files import save_checkpoint
from mmext.engine.checkpoint.fit import load_weights
from mmext.registry import MODELS
from mmext.structures import RotatedBoxes, boxes_to_corners, corners_to_boxes

RECIPES = {
    "le135": "s2anet-le135_r50_fpn_1x_dota.py",
    "le90": "s2anet-le90_r50_fpn_1x_dota.py",
    "cascade": "cascade-s2anet-le135_r50_fpn_1x_dota.py",
}
LIMITS = {
    "Losses": 1e-4,
    "Gradients, same ReLU branches": 1e-4,
    "Change by forcing the branches": 1e-5,
    "Anchors assigned otherwise, no tie": 0,
    "Unmatched detections": 0,
    "Scores": 1e-4,
    "Corners, px": 1e-2,
}
TIE = 1e-5


def size_options(stages: int, width: int) -> dict[str, Any]:
    """Settings that both packages take. At the published width, only the classes change."""
    heads = ["bbox_head_init", *(f"bbox_head_refine.{stage}" for stage in range(stages))]
    options: dict[str, Any] = {"backbone.init_cfg": None}
    for head in heads:
        options[f"{head}.num_classes"] = len(SCENE_CLASSES)
        options[f"{head}.in_channels"] = options[f"{head}.feat_channels"] = width
    options |= {f"{head}.frm_cfg.feat_channels": width for head in heads[1:]}
    if width != 256:
        options |= {"backbone.depth": 18, "backbone.base_channels": width // 4}
        options["neck.in_channels"] = [width // 4, width // 2, width, width * 2]
        options["neck.out_channels"] = width
    return {f"model.{key}": value for key, value in options.items()}


def own_config(recipe: str, width: int) -> Any:
    """mmext's published recipe, changed as docs/how_to/configs.md says."""
    config = load_config(find_config("s2anet/s2anet_r50_dota.py"))
    model, stages = config.model, 2 if recipe == "cascade" else 1
    if recipe == "le90":
        model.bbox_head_init.anchor_generator.angle_version = "le90"
        for head in (model.bbox_head_init, model.bbox_head_refine):
            head.bbox_coder.update(angle_version="le90", edge_swap=True, norm_factor=None)
    model.bbox_head_refine = [model.bbox_head_refine] * stages
    model.train_cfg.stage_loss_weights = [1.0] * stages
    config.merge_from_dict(size_options(stages, width))
    return config


def scenes(folder: Path, size: int) -> list[Record]:
    generate_scenes(folder, 2, seed=0, size=size)
    images = []
    for path in sorted(folder.glob("images/*.png")):
        rows = [line.split() for line in (folder / f"labelTxt/{path.stem}.txt").open()]
        corners = torch.tensor([[float(value) for value in row[:8]] for row in rows])
        images.append(
            {
                "pixels": torch.from_numpy(cv2.imread(str(path))).permute(2, 0, 1).contiguous(),
                "boxes": corners_to_boxes(corners.view(-1, 4, 2)),
                "labels": torch.tensor([SCENE_CLASSES.index(row[8]) for row in rows]),
            }
        )
    # A narrower image is padded, and the anchors on the padding must be left out.
    last, width = images[-1], size - 40
    kept = last["boxes"][:, 0] < width
    last.update(pixels=last["pixels"][..., :width], boxes=last["boxes"][kept])
    last["labels"] = last["labels"][kept]
    return images


def noisy(images: list[Record], deviation: float) -> list[Record]:
    def noise(pixels: Tensor) -> Tensor:
        return (pixels + deviation * torch.randn(pixels.shape)).clamp(0, 255).byte()

    return [{**image, "pixels": noise(image["pixels"])} for image in images]


def trained(config: Any, images: list[Record], steps: int) -> Any:
    """Fit the images from scratch, with the whole backbone and its statistics free."""
    backbone = {**config.model.backbone, "frozen_stages": -1, "norm_eval": False}
    model = MODELS.build({**config.model, "backbone": backbone})
    model.init_weights()
    rate = 0.1 / model.bbox_head_init.feat_channels
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.15)
    for _ in range(steps):
        optimizer.zero_grad()
        losses = model(**prepare(model, noisy(images, 4), RotatedBoxes), mode="loss")
        model.parse_losses(losses)[0].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        schedule.step()
    # At its optimum, a class bias's gradient is a sum that cancels, and only rounding is left.
    for head in (model.bbox_head_init, *model.bbox_head_refine):
        head.retina_cls.bias.data += 0.25
    return model


def skill(result: Record, images: list[Record]) -> dict[str, float]:
    """Show that the weights do something: they move anchors on to objects, and detect those."""
    best = [assigned["ious"].amax(dim=1) for assigned in result["assigned"]]
    hits = 0
    for image, (boxes, _, labels) in zip(images, result["detections"], strict=True):
        original = image["boxes"] * torch.tensor([2, 2, 2, 2, 1])
        same_class = image["labels"][:, None] == labels
        hits += int(((ops.box_iou_rotated(original, boxes) > 0.5) & same_class).any(dim=1).sum())
    return {
        "objects": sum(len(image["labels"]) for image in images),
        "found": hits,
        "detections": sum(len(scores) for _, scores, _ in result["detections"]),
        "anchors": sum(len(assigned["match"]) for assigned in result["assigned"]),
        "branch_points": sum(len(branches) for branches in result["branches"]),
        "iou_before": torch.cat(best[: len(images)]).mean().item(),
        "iou_after": torch.cat(best[-len(images) :]).mean().item(),
    }


def gap(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    """The largest difference within any tensor, over that tensor's largest entry."""
    if list(first) != list(second):
        return math.inf
    tiny = torch.finfo(torch.float32).tiny
    gaps = [(a - second[name]).abs().max() / (a.abs().max() + tiny) for name, a in first.items()]
    return torch.stack(gaps).max().item()


def reassigned(first: Record, second: Record) -> tuple[int, int]:
    """Count the anchors that two assigners match differently: through a tie, and otherwise."""
    ious = first["ious"]
    tied_for_an_object = (ious > ious.amax(dim=1, keepdim=True) - TIE) & (ious > 0)
    tied_for_an_object &= tied_for_an_object.sum(dim=1, keepdim=True) > 1
    tie = tied_for_an_object.any(dim=0) & ((ious - second["ious"]).abs().amax(dim=0) < TIE)
    differs = first["match"] != second["match"]
    return int((differs & tie).sum()), int((differs & ~tie).sum())


def detection_gaps(first: list[Any], second: list[Any]) -> dict[str, float]:
    """Pair detections of a class by their corners, since a box can be written in several ways."""
    unmatched, scores, corners = 0, [torch.zeros(1)], [torch.zeros(1)]
    for (a, a_scores, a_labels), (b, b_scores, b_labels) in zip(first, second, strict=True):
        if not (len(a) and len(b)):
            unmatched += len(a) + len(b)
            continue
        offsets = boxes_to_corners(a)[:, None, :, None] - boxes_to_corners(b)[None, :, None]
        distances = offsets.norm(dim=-1).amin(dim=3).amax(dim=2)
        distance, partner = distances.where(a_labels[:, None] == b_labels, math.inf).min(dim=1)
        paired = distance < 1
        unmatched += len(a) + len(b) - 2 * len(partner[paired].unique())
        scores.append((a_scores - b_scores[partner]).abs()[paired])
        corners.append(distance[paired])
    return {
        "Unmatched detections": unmatched,
        "Scores": torch.cat(scores).max().item(),
        "Corners, px": torch.cat(corners).max().item(),
    }


def compare(first: Record, second: Record) -> dict[str, float]:
    counts = [reassigned(*pair) for pair in zip(first["assigned"], second["assigned"], strict=True)]
    branches = zip(first["branches"], second["branches"], strict=True)
    return {
        "Losses": gap(first["losses"], second["losses"]),
        "Gradients": gap(first["gradients"], second["gradients"]),
        "Branches taken otherwise": sum(int((a != b).sum()) for a, b in branches),
        "Gradients, same ReLU branches": gap(first["pinned_gradients"], second["pinned_gradients"]),
        "Change by forcing the branches": max(first["pinning_change"], second["pinning_change"]),
        "Anchors assigned otherwise by a tie": sum(ties for ties, _ in counts),
        "Anchors assigned otherwise, no tie": sum(others for _, others in counts),
        **detection_gaps(first["detections"], second["detections"]),
    }


def run_peer(python: str, folder: Path) -> Record:
    script = Path(__file__).with_name("s2anet_trial.py")
    environment = {**os.environ, "PYTHONPATH": str(script.resolve().parents[1])}
    command = [python, str(script), str(folder), str(folder / "result.pth")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"MMRotate's S2ANet failed under {python}:\n{done.stderr}")
    return torch.load(folder / "result.pth")


def run_sides(
    folder: Path, pythons: dict[str, str], recipe: str, width: int, size: int, steps: int
) -> tuple[dict[str, Record], dict[str, float]]:
    """Give the result of mmext's model and of MMRotate's under each interpreter, and the skill."""
    config = own_config(recipe, width)
    init_default_scope("mmdet")
    images = scenes(folder, size)
    state = trained(config, images, steps).state_dict()
    save_checkpoint({"state_dict": state}, str(folder / "mmext.pth"))
    images = noisy(images, 8)
    model = MODELS.build(config.model)
    model.load_state_dict(state)
    lead = measure(model, images, RotatedBoxes)
    trial = {
        "config": RECIPES[recipe],
        "options": size_options(len(model.bbox_head_refine), width),
        "images": images,
        "lead": {name: lead[name] for name in ("assigned", "branches")},
    }
    torch.save(trial, folder / "trial.pth")
    sides = {name: run_peer(python, folder) for name, python in pythons.items()}
    model = MODELS.build(config.model)
    load_weights(model, folder / "mmrotate.pth")
    sides["mmext"] = measure(model, images, RotatedBoxes, lead)
    return sides, skill(lead, images)


def faults(gaps: dict[str, float], ability: dict[str, float]) -> list[str]:
    found = [name for name, limit in LIMITS.items() if not gaps[name] <= limit]
    if 2 * ability["found"] < ability["objects"] or ability["iou_after"] < 0.6:
        found.append("The weights have learnt too little: raise --steps")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", nargs="?")
    parser.add_argument("--recipe", choices=RECIPES, default="le135")
    parser.add_argument(
        "--width", type=int, default=256, help="the heads' channels; ResNet-18 unless 256"
    )
    parser.add_argument("--size", type=int, default=160, help="the images' side")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    MMLogger.get_instance("parity", log_level="WARNING")
    pythons = {"MMRotate on MMCV": args.peer_python} if args.peer_python else {}
    pythons["MMRotate on mmext"] = sys.executable
    with tempfile.TemporaryDirectory() as folder:
        settings = args.recipe, args.width, args.size, args.steps
        sides, ability = run_sides(Path(folder), pythons, *settings)
    for name, python in pythons.items():
        if sides[name]["compiled"] != (name == "MMRotate on MMCV"):
            sys.exit(f"{python} has the wrong kind of MMCV for the side '{name}'.")
        print(f"{name}: {sides[name]['versions']}")
    print(
        "{found} of {objects} objects found, in {detections} detections. An object's best anchor "
        "has a mean IoU of {iou_before:.2f}, and {iou_after:.2f} once refined. {anchors} anchors, "
        "{branch_points} ReLUs and maxima.\n".format(**ability)
    )
    pairs = {f"{a} / {b}": compare(sides[a], sides[b]) for a, b in itertools.combinations(sides, 2)}
    print("| |", " | ".join(pairs), "|\n| --- |" + " ---: |" * len(pairs))
    for row in next(iter(pairs.values())):
        cells = [gaps[row] for gaps in pairs.values()]
        print(f"| {row} |", *(f"{c} |" if isinstance(c, int) else f"{c:.1e} |" for c in cells))
    if found := sorted({fault for gaps in pairs.values() for fault in faults(gaps, ability)}):
        sys.exit(f"Failed: {'; '.join(found)}.")


if __name__ == "__main__":
    main()

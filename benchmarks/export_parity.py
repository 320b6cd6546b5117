"""Score a checkpoint in torch, and as an ONNX file through the very lines in docs/how_to/export.md.

It exits with 1 if any class's AP differs by more than 0.002 with mmext's NMS.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import cv2
import torch
from mmengine.evaluator import Evaluator
from mmengine.structures import InstanceData

from mmext.apis import export, load_config
from mmext.cli import flags
from mmext.engine.runner import open_runner
from mmext.utils import format_table

GOAL = 0.002
PAGE = Path(__file__).parents[1] / "docs" / "how_to" / "export.md"
NMS_NAMES = ("mmext's NMS", "OpenCV's NMS")


def documented_detectors(file: Path) -> list[Any]:
    """Give the page's ``detect`` for this file, once with each of its ``suppress``."""
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (detect,) = (block for block in blocks if "def detect" in block)
    detectors = []
    for suppress in (block for block in blocks if "def suppress" in block):
        names: dict[str, Any] = {}
        exec(detect.replace('"model.onnx"', repr(str(file))) + suppress, names)
        detectors.append(names["detect"])
    return detectors


def score(evaluator: Evaluator, dataset: Any, detect: Any) -> dict[str, float]:
    """Score a function from an image to its boxes, scores and labels."""
    for item in dataset:
        sample = item["data_samples"]
        boxes, scores, labels = map(torch.as_tensor, detect(cv2.imread(sample.img_path)))
        sample.pred_instances = InstanceData(bboxes=boxes, scores=scores, labels=labels)
        evaluator.process([sample], None)
    return evaluator.evaluate(len(dataset))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("checkpoint")
    parser.add_argument("--size", type=int, nargs=2, metavar=("WIDTH", "HEIGHT"))
    flags.add_cfg_options(parser)
    args = parser.parse_args()
    options = flags.cfg_options(args) or {}
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "model.onnx")
        exported = export(args.config, args.checkpoint, out, size=args.size, cfg_options=options)
        options = {**options, "load_from": args.checkpoint}
        cfg = load_config(args.config, work_dir=folder, cfg_options=options)
        with open_runner(cfg) as runner:
            results = {"torch": runner.test()}
            dataset, evaluator = runner.test_dataloader.dataset, runner.test_evaluator
            for name, detect in zip(NMS_NAMES, documented_detectors(exported.path), strict=True):
                results[f"ONNX, {name}"] = score(evaluator, dataset, detect)
        print(exported)

    ours, theirs = list(results.values())[:2]
    keys = [key for key in theirs if "AP" in key]
    rows = [[key, *(f"{metrics[key]:.6f}" for metrics in results.values())] for key in keys]
    print(format_table([f"{len(dataset)} images", *results], rows, labels=1))
    worst = max(abs(ours[key] - theirs[key]) for key in keys)
    print(f"The greatest difference with {NMS_NAMES[0]} is {worst:.6f}; the goal is {GOAL}.")
    return int(not worst <= GOAL)


if __name__ == "__main__":
    sys.exit(main())

"""A model's CPU time per frame and its AP: in torch, and exported, on each runtime.

    OMP_NUM_THREADS=1 python benchmarks/runtimes.py CONFIG CHECKPOINT FOLDER [--peer FILE.onnx]

FOLDER keeps the exported files and their scores, so a second run only times them. It exits with 1
if a file misses its goal.
"""

import argparse
import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import mmengine
import numpy as np
import torch
from mmengine.registry import DATASETS

from mmext import apis, ops
from mmext.cli import flags
from mmext.engine.config import scope_of
from mmext.evaluation import DOTAMetric, analyse_errors
from mmext.inference.runtimes import open_session, require_package

RUNTIMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
# Each file's options, and what runs it.
FILES: dict[str, tuple[dict[str, bool], Iterable[str]]] = {
    "float32": ({}, RUNTIMES),
    "`--int8`": ({"int8": True}, RUNTIMES),
    "float32, `--nms`": ({"nms": True}, ["onnxruntime"]),
}
FLOAT_AP, INT8_AP, INT8_DEGREES, INT8_SPEED = 0.002, 0.02, 2, 2


def scores(args: argparse.Namespace, model: Path, runtime: str | None) -> dict[str, float]:
    """The metrics of ``mmext test``, and the mean of the angle errors that its report draws."""
    out = args.folder / f"{model.stem}_{runtime}.pkl"
    metrics = apis.test(
        args.config,
        model,
        runtime=runtime,
        work_dir=args.folder / "logs",
        out=out,
        errors=False,
        cfg_options=args.options,
    )
    metric = DOTAMetric()
    metric.dataset_meta = {"classes": args.classes}
    predictions = mmengine.load(out)
    truths = (args.dataset[index]["data_samples"].to_dict() for index in range(len(args.dataset)))
    metric.process(None, [truth | found for truth, found in zip(truths, predictions, strict=True)])
    images = [(one.found, one.truth) for one in metric.results if one.truth is not None]
    return metrics | {"angle": analyse_errors(images, len(args.classes)).angles.degrees.mean()}


def same_objects(found: Any, expected: Any) -> int:
    """Count the expected objects that have a detection of their class at an IoU above 0.9."""
    ious = ops.box_iou_rotated(torch.from_numpy(expected.boxes), torch.from_numpy(found.boxes))
    same = (ious.numpy() > 0.9) & (expected.labels[:, None] == found.labels)
    return int(same.any(axis=1).sum())


def milliseconds(calls: dict[Any, Callable[[int], Any]], frames: int) -> dict[Any, float]:
    """Each call's median CPU time, as they take turns."""
    times: dict[Any, list[float]] = {key: [] for key in calls}
    for frame in range(frames + 1):
        for key, call in calls.items():
            start = time.process_time()
            call(frame)
            times[key].append(time.process_time() - start)
    return {key: 1e3 * statistics.median(values[1:]) for key, values in times.items()}


def peer_call(file: Path, runtime: str) -> Callable[[int], Any]:
    dims = require_package("onnx").load(file).graph.input[0].type.tensor_type.shape.dim
    images = np.random.default_rng(0).random([dim.dim_value for dim in dims], np.float32)
    session = open_session(str(file), runtime)
    return lambda frame: session(images)


def _detect(detector: Any, paths: list[str], frame: int) -> Any:
    return detector(paths[7 * frame % len(paths)])


def measure(args: argparse.Namespace) -> tuple[dict[str, Any], dict[Any, float]]:
    models: dict[str, tuple[Path, str | None]] = {"torch | float32": (args.checkpoint, None)}
    for name, (options, runtimes) in FILES.items():
        file = args.folder / f"{next(iter(options), 'float32')}.onnx"
        if not file.exists():
            more: dict[str, Any] = {"dynamic": True, "cfg_options": args.options, **options}
            print(apis.export(args.config, args.checkpoint, file, **more))
        models |= {f"{RUNTIMES[runtime]} | {name}": (file, runtime) for runtime in runtimes}
    detectors = {
        row: apis.Detector(args.config, model, runtime=runtime)
        for row, (model, runtime) in models.items()
    }
    paths = [args.dataset.get_data_info(index)["img_path"] for index in range(len(args.dataset))]
    calls: dict[str, Callable[[int], Any]] = {
        row: partial(_detect, detector, paths) for row, detector in detectors.items()
    }
    for runtime, title in RUNTIMES.items() if args.peer else ():
        calls[f"{title} | {args.peer.stem}, the network alone"] = peer_call(args.peer, runtime)
    times = milliseconds(calls, args.frames)

    kept = args.folder / "scores.json"
    found = json.loads(kept.read_text()) if kept.exists() else {}
    expected = None
    for row in (row for row in models if row not in found):
        found[row] = scores(args, *models[row])
        if args.large_image:
            if expected is None:
                expected = detectors["torch | float32"](args.large_image)
            objects = detectors[row](args.large_image) if models[row][1] else expected
            found[row]["objects"] = [len(objects), same_objects(objects, expected)]
        kept.write_text(json.dumps(found))
    return found, times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", type=Path, help="another library's ONNX file, of a fixed size")
    parser.add_argument("--large-image", help="an image in which all must find the same objects")
    parser.add_argument("--frames", type=int, default=20, help="how many are timed")
    parser.add_argument("--mean-of", nargs="+", metavar="CLASS", help="default: all classes")
    flags.add_cfg_options(parser)
    args = parser.parse_args()
    args.options = flags.cfg_options(args)
    with contextlib.redirect_stdout(sys.stderr):
        cfg = apis.load_config(args.config, cfg_options=args.options)
        with scope_of(cfg):
            args.dataset = DATASETS.build(cfg.test_dataloader.dataset)
        args.classes = args.dataset.metainfo["classes"]
        found, times = measure(args)

    for one in found.values() if args.mean_of else ():
        one["dota/AP50"] = statistics.mean(one[f"dota/{name}_AP50"] for name in args.mean_of)
    print("| Runtime | Model | CPU ms a frame | mAP50 | Mean angle error |")
    print("| --- | --- | ---: | ---: | ---: |")
    for row, taken in times.items():
        cells = (
            f"{found[row]['dota/AP50']:.4f} | {found[row]['angle']:.1f}" if row in found else "|"
        )
        print(f"| {row} | {taken:.0f} | {cells} |")
    print()
    own, missed = found.pop("torch | float32"), False
    for row, one in found.items():
        change = max(abs(one[key] - own[key]) for key in own if key.endswith("AP50"))
        line = f"{row}: a class's AP50 is up to {change:.5f} from torch's"
        if "objects" in one:
            count, same = one["objects"]
            line += f"; {count} objects in the large image, with {same} of its {own['objects'][0]}"
        if "int8" in row:
            speed = times[row.replace("`--int8`", "float32")] / times[row]
            line += f"; {speed:.2f} times as fast as float32"
            met = (
                own["dota/AP50"] - one["dota/AP50"] <= INT8_AP
                and one["angle"] - own["angle"] <= INT8_DEGREES
                and speed >= INT8_SPEED
            )
        else:
            met = change <= FLOAT_AP and one.get("objects") == own.get("objects")
        print(line + ("" if met else ". MISSED"))
        missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

"""Time mmext's S2ANet beside its own export in ONNX Runtime, and beside ``torch.compile``.

Each side takes the same pixels to every cell's box and scores, in float32, and stops before NMS.
Results are compared first, and a difference is an error. Compiling takes minutes on a first run:
``--against onnxruntime`` leaves it out.
"""

import argparse
import copy
import functools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from s2anet_parity import scenes
from s2anet_trial import prepare
from torch import Tensor
from whole_model import calibrate, in_turns, positive, table_row

from mmext import apis
from mmext.models.layout import feed_channels_last
from mmext.structures import RotatedBoxes, regularize_boxes

CONFIG = "s2anet/s2anet_r50_dota.py"
LIMITS = {"Scores": 1e-3, "Centres, px": 0.05, "Sides, as a share": 1e-3}
Run = Callable[[], tuple[Tensor, Tensor]]


def build(size: int, folder: Path) -> tuple[Any, Tensor]:
    """Give the model, with the statistics of trained weights, and a batch of two images."""
    from mmengine import init_default_scope
    from mmengine.registry import MODELS

    config = apis.load_config(apis.find_config(CONFIG))
    config.model.backbone.init_cfg = None
    init_default_scope(config.default_scope)
    model = MODELS.build(config.model)
    feed_channels_last(model)
    image = scenes(folder, size)[0]
    calibrate(model, prepare(model, [image], RotatedBoxes), candidates=500)
    return model, torch.stack([image["pixels"], image["pixels"].flip(2)]).float()


def in_torch(model: Any, pixels: Tensor, compiled: bool = False) -> Run:
    def network(inputs: Tensor) -> tuple[Tensor, Tensor]:
        dense = model.predict_dense(inputs, inputs.shape[2:])
        return regularize_boxes(dense.boxes, dense.angle_version), dense.scores

    # Freezing lets Inductor fold the norms and pack the weights once, as ONNX Runtime does.
    run = torch.compile(network, options={"freezing": True}) if compiled else network
    return lambda: run(model.data_preprocessor({"inputs": list(pixels)})["inputs"])


def in_onnxruntime(model: Any, pixels: Tensor, folder: Path) -> Run:
    from mmext.datasets import DOTADataset
    from mmext.inference.runtimes import require_package

    onnxruntime = require_package("onnxruntime")
    checkpoint, meta = folder / "model.pth", {"dataset_meta": dict(DOTADataset.METAINFO)}
    torch.save({"state_dict": model.state_dict(), "meta": meta}, checkpoint)
    config, out = apis.find_config(CONFIG), folder / "model.onnx"
    apis.export(config, checkpoint, out, size=pixels.size(2), progress=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(out, options, providers=["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: pixels.numpy()}
    print(f"ONNX Runtime {onnxruntime.__version__}.")

    def run() -> tuple[Tensor, Tensor]:
        boxes, scores = map(torch.from_numpy, session.run(None, feed))
        return boxes, scores

    return run


def require_agreement(
    name: str, theirs: tuple[Tensor, Tensor], ours: tuple[Tensor, Tensor]
) -> None:
    # Rounding may swap the sides of a box that is about square.
    sides = [boxes[..., 2:4].sort().values for boxes, _ in (theirs, ours)]
    errors = theirs[1] - ours[1], (theirs[0] - ours[0])[..., :2], sides[0] / sides[1] - 1
    gaps = {what: float(error.abs().max()) for what, error in zip(LIMITS, errors, strict=True)}
    print(f"{name}:", *(f"{what} {gap:.1e};" for what, gap in gaps.items()), flush=True)
    if faults := [what for what, limit in LIMITS.items() if not gaps[what] <= limit]:
        sys.exit(f"{name} and mmext differ in: {'; '.join(faults)}.")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peers = {"onnxruntime": "ONNX Runtime", "compile": "`torch.compile`"}
    parser.add_argument("--against", nargs="+", choices=peers, default=list(peers))
    for flag, default, meaning in [
        ("--size", 512, "the side of the two images"),
        ("--rounds", 5, "turns of each side"),
        ("--threads", 2, "each side's threads"),
    ]:
        parser.add_argument(flag, type=positive, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    args = parser.parse_args()

    from mmengine import MMLogger

    MMLogger.get_instance("beside_runtimes", log_level="ERROR")
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(f"torch {torch.__version__}, {args.threads} threads, 2 images of {args.size} px.")
    clock = time.process_time if args.cpu_time else time.perf_counter
    # Idle threads spin for a while, and would take cores from the next side.
    pause = functools.partial(time.sleep, 0.2)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        model, pixels = build(args.size, Path(folder))
        ours = in_torch(model, pixels)
        for peer in args.against:
            if peer == "compile":
                theirs = in_torch(copy.deepcopy(model), pixels, compiled=True)
            else:
                theirs = in_onnxruntime(model, pixels, Path(folder))
            require_agreement(peers[peer], theirs(), ours())
            times = in_turns([theirs, pause, ours, pause], args.rounds, torch.device("cpu"), clock)
            rows.append(table_row(peers[peer], times[::2], 1))
    print("\n| Against | Theirs, s | mmext, s | Ratio | Goal |\n| --- |" + " ---: |" * 4)
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()

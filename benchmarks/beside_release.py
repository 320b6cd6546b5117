"""A detector's training step against another installation of mmext, interleaved.

``python benchmarks/beside_release.py PYTHON``, where PYTHON has the other mmext. Each side builds
the config of that name that it ships, and both get the same weights, images and objects. Losses and
gradients are compared first.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch


def batch(size: int, objects: int) -> dict[str, Any]:
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData

    from mmext.structures import RotatedBoxes

    torch.manual_seed(1)
    samples = []
    for _ in range(2):
        least, span = torch.tensor([[0, 0, 8, 8, -0.7], [size, size, 56, 56, 1.4]])
        sample = DetDataSample(metainfo={"img_shape": (size, size), "scale_factor": (1.0, 1.0)})
        sample.gt_instances = InstanceData(
            bboxes=RotatedBoxes(least + span * torch.rand(objects, 5)),
            labels=torch.randint(3, (objects,)),
        )
        samples.append(sample)
    return {"inputs": list(torch.rand(2, 3, size, size) * 255), "data_samples": samples}


def serve(args: argparse.Namespace) -> None:
    """Take a step for each line of input, and answer with its seconds."""
    from mmengine import init_default_scope
    from mmengine.registry import MODELS

    from mmext.apis import find_config, load_config
    from mmext.models.layout import feed_channels_last

    answers, sys.stdout = sys.stdout, sys.stderr
    config = load_config(find_config(args.config))
    config.model.backbone.init_cfg = None
    init_default_scope(config.default_scope)
    torch.manual_seed(0)
    model = MODELS.build(config.model)
    model.init_weights()
    if config.get("channels_last"):
        feed_channels_last(model)
    model.train()
    for turn, _ in enumerate(sys.stdin):
        data = batch(args.size, args.objects)
        model.zero_grad()
        start = time.perf_counter()
        total, losses = model.parse_losses(
            model(**model.data_preprocessor(data, True), mode="loss")
        )
        total.backward()
        seconds = time.perf_counter() - start
        if turn == 0:
            grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
            torch.save({"losses": dict(losses), "gradients": grads}, args.serve)
        print(seconds, file=answers, flush=True)


def take_turn(worker: Any) -> float:
    """A worker is frozen between its turns, or its threads would spin in the other's."""
    os.kill(worker.pid, signal.SIGCONT)
    print(file=worker.stdin, flush=True)
    seconds = float(worker.stdout.readline())
    os.kill(worker.pid, signal.SIGSTOP)
    return seconds


def compare(args: argparse.Namespace, folder: Path) -> None:
    files = [folder / "this.pt", folder / "release.pt"]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([python, __file__, *sys.argv[1:], "--serve", file], **pipes)
        for python, file in zip([sys.executable, args.python], files, strict=True)
    ]
    try:
        _, *turns = [list(map(take_turn, workers)) for _ in range(args.turns + 1)]
    finally:
        for worker in workers:
            worker.kill()
    ours, theirs = (torch.load(file, weights_only=True) for file in files)
    for kind, expected in theirs.items():
        gaps = [(ours[kind][k] - v).norm() / v.norm().clamp(min=1e-30) for k, v in expected.items()]
        print(f"The {len(gaps)} {kind} differ by at most {max(gaps).item():.1e}, relatively.")
    if turns:
        this, release = map(statistics.median, zip(*turns, strict=True))
        ratios = sorted(a / b for a, b in turns)
        print(
            f"A step takes {this:.3f} s, and the release's {release:.3f} s. Turn by turn the ratio "
            f"is {statistics.median(ratios):.3f}, from {ratios[0]:.2f} to {ratios[-1]:.2f}."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--config", default="s2anet/s2anet_r50_dota.py")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--objects", type=int, default=40)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(arguments, Path(scratch))

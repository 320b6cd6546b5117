"""Time the box losses, both passes, and the task-aligned assigner, beside their plain-torch forms.

It needs MMRotate. The sizes are a DOTA batch's: two images of 1024 px, with 200 objects each and 13
positives an object. A loss gets either those positives or all the anchors with a weight for each.
The sides' results are compared first. The exit status is 1 if a part is under 5 times as fast.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mmext import models, ops
from mmext.benchmark.workloads import assignment_inputs, loss_inputs
from mmext.ops.runtime.kernel_check import describe_device
from mmext.ops.specs.samples import Draw
from mmext.utils import format_table

GOAL = 5
IMAGES, OBJECTS, SIZE, ANCHORS, TOPK = 2, 200, 1024, 21824, 13  # TOPK is the default.

Run = Callable[[], tuple[Tensor, ...]]


def plain_probiou(first: Tensor, second: Tensor) -> Tensor:
    """The paper's formula, for boxes that broadcast. MMRotate has none."""

    def covariance(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        x, y, w, h, angle = boxes.unbind(-1)
        w, h, cos, sin = w * w / 12, h * h / 12, angle.cos(), angle.sin()
        cos2, sin2 = cos * cos, sin * sin
        return x, y, w * cos2 + h * sin2, w * sin2 + h * cos2, (w - h) * cos * sin, w * h

    (x1, y1, a1, b1, c1, d1), (x2, y2, a2, b2, c2, d2) = covariance(first), covariance(second)
    a, b, c, x, y = a1 + a2, b1 + b2, c1 + c2, x1 - x2, y1 - y2
    determinant = a * b - c * c
    offset = (a * y * y + b * x * x - 2 * c * x * y) / determinant / 4
    distance = offset + (determinant / (4 * (d1 * d2).sqrt())).log() / 2
    return 1 - (1 - (-distance.clamp(max=80)).exp()).clamp(min=1e-7).sqrt()


def plain_probiou_loss(pred: Tensor, target: Tensor, weight: Tensor, avg_factor: float) -> Tensor:
    return ((1 - plain_probiou(pred, target)) * weight).sum() / avg_factor


def plain_iou_loss(pred: Tensor, target: Tensor, weight: Tensor, avg_factor: float) -> Tensor:
    """MMRotate's ``RotatedIoULoss``, which mmext would patch to call its own operator."""
    from mmcv.ops import diff_iou_rotated_2d

    iou = diff_iou_rotated_2d(pred[None], target[None]).squeeze(0).clamp(min=1e-6)
    return (-iou.log() * weight).sum() / avg_factor


def plain_assignment(
    points: Tensor, logits: Tensor, boxes: Tensor, objects: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """One image's, on matrices of objects by anchors. It rescues no object that wins nothing."""
    x, y, w, h, angle = objects[..., None].unbind(1)
    dx, dy, cos, sin = points[:, 0] - x, points[:, 1] - y, angle.cos(), angle.sin()
    inside = (dx * cos + dy * sin).abs() < w.clamp(min=16) / 2
    inside &= (dy * cos - dx * sin).abs() < h.clamp(min=16) / 2
    overlap = plain_probiou(objects[:, None], boxes).clamp(min=1e-3)
    fit = logits.sigmoid().T[labels] * overlap**6 * inside
    picked = torch.zeros_like(inside).scatter_(1, fit.topk(TOPK).indices, True) & inside
    best, owner = (overlap * picked).max(0)
    won = torch.zeros_like(inside).scatter_(0, owner[None], True) & picked
    fit = fit * won
    scale = (overlap * won).amax(1, keepdim=True) / fit.amax(1, keepdim=True).clamp(min=1e-30)
    return (owner + 1) * (best > 0), (fit * scale).amax(0)


def both_passes(loss: Callable[..., Tensor], pred: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    value = loss(pred, *rest, avg_factor=IMAGES * OBJECTS * TOPK)
    return value.detach(), *torch.autograd.grad(value, pred)


def cases(device: torch.device) -> Iterator[tuple[str, str, Run, Run]]:
    """Yield a part, its workload, and mmext's and the plain way to run it."""
    from mmrotate.models.losses import GDLoss

    kld: dict[str, Any] = {"loss_type": "kld", "tau": 1.0}
    losses = {
        "ProbIoULoss": (models.ProbIoULoss(angle_weight=0), plain_probiou_loss),
        "GDLoss, KLD": (models.GDLoss(**kld), GDLoss(**kld)),
        "GDLoss, GWD": (models.GDLoss("gwd"), GDLoss("gwd")),
        "RotatedIoULoss": (models.RotatedIoULoss(), plain_iou_loss),
    }
    positives = IMAGES * OBJECTS * TOPK
    for name, sides in losses.items():
        for rows in (IMAGES * ANCHORS, positives):
            pred, *rest = loss_inputs(Draw(torch.float32, device), positives, rows)
            ours, plain = (
                functools.partial(both_passes, side, pred.requires_grad_(), *rest) for side in sides
            )
            yield name, f"{positives} of {rows} rows", ours, plain

    inputs = assignment_inputs(Draw(torch.float32, device), IMAGES, OBJECTS, SIZE)

    def by_image() -> tuple[Tensor, ...]:
        results = [plain_assignment(*image) for image in zip(*inputs, strict=True)]
        return tuple(map(torch.stack, zip(*results, strict=True)))

    fused = functools.partial(ops.task_aligned_assign, *inputs)
    yield "task_aligned_assign", f"{IMAGES} x {OBJECTS} objects x {ANCHORS}", fused, by_image


def difference(ours: Run, plain: Run) -> float:
    """The greatest relative difference among the results, in the L1 norm."""
    pairs = zip(ours(), plain(), strict=True)
    return max(float((a - b).abs().sum() / b.abs().sum()) for a, b in pairs)


def milliseconds(run: Run, device: torch.device, seconds: float) -> float:
    """On one thread of a CPU this is CPU time, which other processes disturb less."""
    alone = device.type == "cpu" and torch.get_num_threads() == 1
    clock = time.thread_time if alone else time.perf_counter
    calls, start = 0, clock()
    while not calls or clock() - start < seconds:
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        calls += 1
    return (clock() - start) / calls * 1e3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.05, help="the length of a turn")
    args = parser.parse_args()

    from mmext.compat import mend

    mend()
    torch.set_num_threads(args.threads)
    rows, met = [], True
    for name, workload, *sides in cases(args.device):
        gap = difference(*sides)
        turns = [
            [milliseconds(side, args.device, args.seconds) for side in sides]
            for _ in range(args.rounds)
        ]
        ours, plain = map(statistics.median, zip(*turns, strict=True))
        ratios = [slow / fast for fast, slow in turns]
        met &= plain / ours >= GOAL and gap < 1e-2
        spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
        cells = f"{ours:.2f}", f"{plain:.2f}", f"{plain / ours:.1f}", spread, f"{gap:.0e}"
        rows.append([name, workload, *cells])
    print(f"torch {torch.__version__}, {describe_device(args.device)}, threads: {args.threads}")
    header = ["part", "workload", "mmext, ms", "plain, ms", "times as fast", "range", "difference"]
    print(format_table(header, rows, labels=2))
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())

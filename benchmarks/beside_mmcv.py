"""Time mmext's operators beside a compiled MMCV, in one process, and print a Markdown table.

Run it in an environment that has both: ``python benchmarks/beside_mmcv.py [WORD]``, where WORD
picks workloads by name. Results are compared before times are, and the two take turns.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import mmcv
import torch
from torch import Tensor

import mmext.ops

# Given an operator library, a function that runs the workload once.
Workload = Callable[[Any], Callable[[], Any]]
ROUNDS = 5
SECONDS_PER_TURN = 0.2


def random_boxes(count: int, spread: float, least: float, most: float) -> Tensor:
    low = torch.tensor([0, 0, least, least, -math.pi / 2])
    high = torch.tensor([spread, spread, most, most, math.pi / 2])
    return low + torch.rand(count, 5) * (high - low)


def square_anchors() -> Tensor:
    levels = []
    for stride in (8, 16, 32, 64, 128):
        y, x = torch.cartesian_prod(*[torch.arange(0.0, 1024, stride)] * 2).T
        side = torch.full_like(x, 4 * stride)
        levels.append(torch.stack([x, y, side, side, 0 * x], 1))
    return torch.cat(levels)


def calling(name: str, *args: Any) -> Workload:
    return lambda ops: lambda: getattr(ops, name)(*args)


def filter_gradient(filters: Tensor, indices: Tensor) -> Workload:
    def prepare(ops: Any) -> Callable[[], Any]:
        leaf = filters.clone().requires_grad_()
        copies = ops.active_rotated_filter(leaf, indices)
        grad = copies.detach().sin()
        return lambda: torch.autograd.grad(copies, leaf, grad, retain_graph=True)

    return prepare


def deform_both_passes(*tensors: Tensor) -> Workload:
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    grad = torch.randn_like(tensors[0])
    return lambda ops: lambda: torch.autograd.grad(ops.deform_conv2d(*leaves, 1, 1), leaves, grad)


def workloads() -> Iterator[tuple[str, Workload]]:
    for shape in ([32, 256, 1, 3, 3], [64, 512, 1, 3, 3], [32, 128, 8, 3, 3]):
        rotation = (torch.randn(shape), mmext.ops.rotation_indices(shape[2], 8))
        yield f"Filter rotation {shape}, forward", calling("active_rotated_filter", *rotation)
        yield f"Filter rotation {shape}, backward", filter_gradient(*rotation)

    assignment = (random_boxes(200, 1024, 8, 128), square_anchors())
    yield "Rotated IoU, 200 boxes x 21,824 anchors", calling("box_iou_rotated", *assignment)
    dense = (random_boxes(1000, 64, 32, 96), random_boxes(1000, 64, 32, 96))
    yield "Rotated IoU, dense 1000 x 1000", calling("box_iou_rotated", *dense)

    for count in (2000, 10000):
        boxes = random_boxes(200, 1024, 16, 96).repeat(count // 200, 1)
        boxes += torch.randn(count, 5) * torch.tensor([4, 4, 2, 2, 0.1])
        scores = torch.randperm(count) / count
        yield f"Rotated NMS, {count:,} boxes", calling("nms_rotated", boxes, scores, 0.1)

    # Offsets stay clear of cell borders, where their gradient jumps.
    offset = torch.randint(-2, 2, (2, 18, 64, 64)) + 0.01 + 0.98 * torch.rand(2, 18, 64, 64)
    convolution = (torch.randn(2, 256, 64, 64), offset, torch.randn(256, 256, 3, 3) / 48)
    name = "Deformable convolution [2, 256, 64, 64]"
    yield f"{name}, forward", calling("deform_conv2d", *convolution, 1, 1)
    yield f"{name}, both passes", deform_both_passes(*convolution)


def expect_agreement(name: str, ours: Any, theirs: Any) -> None:
    for a, b in zip(*([r] if isinstance(r, Tensor) else r for r in (ours, theirs)), strict=True):
        if a.shape != b.shape or (a - b).abs().sum() > 1e-4 * b.abs().sum():
            sys.exit(f"{name}: the results differ, so the times would mean nothing.")


def one_turn(run: Callable[[], Any]) -> float:
    """The median milliseconds of a short burst of calls."""
    times: list[float] = []
    while sum(times) < SECONDS_PER_TURN:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def describe(times: tuple[float, ...]) -> str:
    median = statistics.median(times)
    digits = max(0, 2 - math.floor(math.log10(median)))
    return f"{median:.{digits}f} ± {(max(times) - min(times)) / 2 / median:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    import mmcv.ops as peer

    if "mmext" in peer.get_compiler_version():
        sys.exit("This environment has mmcv-lite. Run this where a compiled MMCV is installed.")
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    print(
        f"torch {torch.__version__}, MMCV {mmcv.__version__}, {mmext.ops.instruction_set()}, "
        f"{arguments.threads} threads\n\n| Workload | MMCV, ms | mmext, ms | Ratio |\n"
        "| --- | ---: | ---: | ---: |"
    )
    for name, workload in workloads():
        if arguments.word.lower() in name.lower():
            runs = workload(peer), workload(mmext.ops)
            expect_agreement(name, runs[1](), runs[0]())
            theirs, ours = zip(*([*map(one_turn, runs)] for _ in range(ROUNDS)), strict=True)
            ratio = statistics.median(theirs) / statistics.median(ours)
            print(f"| {name} | {describe(theirs)} | {describe(ours)} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()

"""Time mmext's operators beside a peer's, in one process, and print a Markdown table.

Run it in an environment that has the peer: ``python benchmarks/beside_peer.py PEER [WORD]``, where
WORD picks workloads by name. Results are compared before times are, and the two take turns.
"""

import argparse
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from workloads import workloads

import mmext.ops

ROUNDS = 5
SECONDS_PER_TURN = 0.2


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


def load_peer(name: str) -> tuple[str, Any, Any]:
    """The peer's version, its CPU operators and mmext's, with the same calling conventions."""
    if name == "mmcv":
        import mmcv.ops

        if "mmext" in mmcv.ops.get_compiler_version():
            sys.exit("This environment has mmcv-lite. Run this where a compiled MMCV is installed.")
        # MMCV's roi_pool has no CPU kernel.
        return mmcv.__version__, SimpleNamespace(**{**vars(mmcv.ops), "roi_pool": None}), mmext.ops
    import torchvision

    theirs = SimpleNamespace(
        roi_pool=torchvision.ops.roi_pool,
        roi_align=functools.partial(torchvision.ops.roi_align, aligned=True),
    )
    rounded = functools.partial(mmext.ops.roi_pool, convention="torchvision")
    return (
        torchvision.__version__,
        theirs,
        SimpleNamespace(**{**vars(mmext.ops), "roi_pool": rounded}),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["mmcv", "torchvision"])
    parser.add_argument("word", nargs="?", default="")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    version, peer, own = load_peer(arguments.peer)
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    print(
        f"torch {torch.__version__}, {arguments.peer} {version}, {mmext.ops.instruction_set()}, "
        f"{arguments.threads} threads\n\n| Workload | {arguments.peer}, ms | mmext, ms | Ratio |\n"
        "| --- | ---: | ---: | ---: |"
    )
    for name, workload in workloads():
        if arguments.word.lower() in name.lower() and getattr(peer, workload.operator, None):
            runs = workload.prepare(peer), workload.prepare(own)
            expect_agreement(name, runs[1](), runs[0]())
            theirs, ours = zip(*([*map(one_turn, runs)] for _ in range(ROUNDS)), strict=True)
            ratio = statistics.median(theirs) / statistics.median(ours)
            print(f"| {name} | {describe(theirs)} | {describe(ours)} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()

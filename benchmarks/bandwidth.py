"""Print each kernel's microseconds, and its share of the device's bandwidth.

The bandwidth is that of a copy which moves as many bytes as the call must, since caches make it
depend on the size. On a GPU both are replayed from a CUDA graph, which leaves out Python's time.
NMS cannot be: the size of its result needs a synchronisation. Only torch is needed.
"""

import argparse
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mmext.benchmark.selection import LAYOUTS, select
from mmext.ops.runtime.kernel_check import describe_device
from mmext.ops.runtime.observers import OpCall, observing
from mmext.ops.runtime.timer import Timer
from mmext.utils import atomic_write, format_table

ROUNDS = 9
CALLS_PER_GRAPH = 20


def microseconds(run: Callable[[], Any], device: torch.device, capture: bool) -> float:
    run()
    calls = 1
    if capture and device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(CALLS_PER_GRAPH):
                run()
        run, calls = graph.replay, CALLS_PER_GRAPH
    timers = [Timer(device) for _ in range(ROUNDS)]
    for timer in timers:
        timer.mark()
        run()
        timer.mark()
    return statistics.median(timer.ms() for timer in timers) * 1e3 / calls


def measure(call: OpCall, device: torch.device) -> dict[str, Any]:
    capture = "nms" not in call.spec.name
    own = microseconds(functools.partial(call.spec.kernel, *call.args), device, capture)
    moved = call.spec.cost(*call.args).bytes
    source = torch.ones(moved // 8, device=device)
    # A product is a kernel like ours, where a GPU would hand copy_() to its copy engine.
    copy = functools.partial(torch.mul, source, 1, out=torch.empty_like(source))
    share = microseconds(copy, device, capture=True) / own
    return {"kernel": call.spec.direction, "us": own, "GB/s": moved / own / 1e3, "share": share}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="picks workloads by name")
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--out", type=Path, help="a file for the rows, as JSON")
    arguments = parser.parse_args()
    device, rows = arguments.device, []
    for case in select([arguments.word], device, layouts=LAYOUTS):
        workload = case.workload
        if case.passes == "forward" and "both" in workload.passes:
            continue
        run = workload.prepare(workload.job(case.passes, torch.float32, case.layout, device))
        calls: list[OpCall] = []
        with observing(calls.append):
            run()
        name = {"operator": workload.operator, "workload": workload.name, "layout": case.layout}
        with torch.no_grad():
            rows += [name | measure(call, device) for call in calls]
    print(f"torch {torch.__version__}, {describe_device(device)}, float32")
    header = ["operator", "workload", "layout", "kernel", "us", "GB/s", "of a copy"]
    styles = ["", "", "", "", ".1f", ".1f", ".0%"]
    print(format_table(header, [list(map(format, row.values(), styles)) for row in rows], labels=4))
    if arguments.out:
        with atomic_write(arguments.out) as partial:
            partial.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()

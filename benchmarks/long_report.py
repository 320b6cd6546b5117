"""Print what the report costs on generated records of a long run, and keep its page.

Each iteration has 30 operator lines and a step line. One in 50 has 12 checks, and one in 500 a
score. The records of 100,000 iterations take about 1 GB in the temporary folder.
"""

import argparse
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from mmext.hooks.records import append_records
from mmext.hooks.report import write_report

SITES = [
    {"op": op, "direction": direction, "layer": f"bbox_head.stages.{stage}.{op}"}
    for op in ("deform_conv2d", "active_rotated_filter", "roi_align_rotated")
    for direction in ("forward", "backward")
    for stage in range(5)
]
TENSORS = {"shapes": [[2, 256, 64, 80], [256, 256, 3, 3]], "dtype": "float32", "device": "cpu"}


def write_iteration(folder: str, iteration: int, draw: random.Random) -> None:
    times = [round(draw.uniform(1, 2), 6) for _ in SITES]
    work = {"calls": 1, "bytes": 4_000_000, "flops": 50_000_000, "step_ms": 200.0, **TENSORS}
    step = {"data_ms": 9.0, "step_ms": 200.0, "operators_ms": sum(times), "optimizer_ms": 8.0}
    files: dict[str, list[dict[str, object]]] = {
        "op_profile": [
            {**site, **work, "ms": ms, "io_efficiency": 0.2 / ms, "compute_efficiency": 0.5 / ms}
            for site, ms in zip(SITES, times, strict=True)
        ],
        "step_profile": [dict(step)],
    }
    if iteration % 50 == 1:
        files["op_accuracy"] = [
            {**site, **TENSORS, "error": draw.uniform(0, 1e-6), "threshold": 1e-5, "passed": True}
            for site in draw.sample(SITES, 12)
        ]
    if iteration % 500 == 0:
        files["model_accuracy"] = [{"metrics": {"mAP": draw.random(), "recall": draw.random()}}]
    for name, records in files.items():
        append_records(
            folder, name, 0, ({"iter": iteration, "phase": "train", **r} for r in records)
        )


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=100_000)
    parser.add_argument("--out", type=Path, default=Path("work_dirs/long_report.html"))
    args = parser.parse_args()
    draw, done = random.Random(0), 0
    with tempfile.TemporaryDirectory() as folder:
        for length in args.iterations // 100, args.iterations:
            for iteration in range(done + 1, length + 1):
                write_iteration(folder, iteration, draw)
            done = length
            records = sum(path.stat().st_size for path in Path(folder).iterdir())
            start = time.process_time()
            page = write_report([Path(folder)], args.out)
            print(
                f"{length:,} iterations, {records / 1e6:,.0f} MB of records: "
                f"{time.process_time() - start:.1f} s of CPU, a page of "
                f"{page.stat().st_size / 1e3:.0f} kB, peak memory {peak_megabytes():.0f} MB"
            )


if __name__ == "__main__":
    main()

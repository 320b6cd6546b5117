"""The parts that time mmext beside its peers. A wrong result fails them, and slowness does not."""

import json
import statistics
import sys
import textwrap
from collections import defaultdict
from functools import partial
from importlib.util import find_spec

from mmext.compat.releases import mmcv_is_lite
from tests.gpu.report import CannotRun, Failure, NotApplicable
from tests.gpu.runs import OPENMMLAB

LEAST_SHARE = 0.6
_LARGER_FILTERS = ("[64,512,1,3,3]", "[32,128,8,3,3]")


def speed(box):
    yield "beside torchvision", partial(_operators, box, "torchvision")
    yield "filter rotation", partial(_bandwidth, box)


def step(box):
    yield "ResNet-50 S2ANet", partial(_step, box)


def mmcv(box):
    if find_spec("mmcv") is None or mmcv_is_lite():
        yield "all checks", _no_mmcv
    else:
        yield "operators", partial(_operators, box, "mmcv")
        yield "ResNet-50 S2ANet", partial(_step, box)


def _no_mmcv():
    raise NotApplicable("this Python has no compiled MMCV")


def _goal(box, text, met):
    return "" if box.rehearsal else f" Goal, {text}: {'met' if met else 'MISSED'}."


def _operators(box, peer):
    box.require(peer)
    short = ["--size", "small", "--rounds", 1, "--seconds", 0.01] * box.rehearsal
    peers = ["--no-local-peers", "--peer", f"{peer}={sys.executable}"]
    box.mmext("benchmark", *peers, *short, "--out", box.folder)
    ratios, slower, untimed = defaultdict(list), [], set()
    for row in json.loads((box.folder / "benchmark.json").read_text())["rows"]:
        theirs = row["peers"][peer]
        if theirs["status"] == "timed":
            ratios[row["operator"]].append(ratio := theirs["median_ms"] / row["mmext"]["median_ms"])
            if ratio < 1:
                slower.append(f"{row['operator']} {row['workload']} {row['passes']} {ratio:.2f}")
        elif theirs["status"] != "lacks":
            untimed.add(f"{row['operator']} ({theirs['status']})")
    if not ratios:
        raise CannotRun(f"{peer} ran no workload on {box.device}; benchmark.md says why")
    spans = {
        name: " to ".join(dict.fromkeys(f"{end(values):.2f}" for end in (min, max)))
        for name, values in ratios.items()
    }
    lines = [
        f"slower in {len(slower)} of {sum(map(len, ratios.values()))} workloads."
        + _goal(box, "in none", not slower),
        f"Times as fast: {', '.join(f'{name} {span}' for name, span in spans.items())}",
        *[f"Slower: {'; '.join(slower)}"] * bool(slower),
        *[f"No time for {peer}: {', '.join(sorted(untimed))}"] * bool(untimed),
    ]
    return "\n".join(textwrap.fill(line, 100) for line in lines)


def _bandwidth(box):
    out = box.folder / "bandwidth.json"
    words = ["benchmarks/bandwidth.py", "active_rotated_filter", "--device", box.device]
    box.python(*words, "--out", out)
    rows = [row for row in json.loads(out.read_text()) if row["workload"] in _LARGER_FILTERS]
    if {row["workload"] for row in rows} != set(_LARGER_FILTERS):
        raise Failure(f"bandwidth.py did not time {' and '.join(_LARGER_FILTERS)}")
    least = min(row["share"] for row in rows)
    lines = [
        f"{least:.0%} of a copy's bandwidth, or more."
        + _goal(box, f"{LEAST_SHARE:.0%}", least >= LEAST_SHARE),
        *("{workload} {kernel}: {us:.1f} us, {share:.0%}".format(**row) for row in rows),
    ]
    return "\n".join(lines)


def _step(box):
    box.require(*OPENMMLAB, "mmrotate", "e2cnn")
    size, rounds = (128, 1) if box.rehearsal else (1024, 20)
    out = box.folder / "whole_model.json"
    words = ["benchmarks/whole_model.py", "--only", "model", "--allow-lite", "--out", out]
    box.python(*words, "--device", box.device, "--size", size, "--rounds", rounds)
    found = json.loads(out.read_text())
    lines = [f"agrees with MMRotate's, on {found['operators']}, for 2 images of {size} px"]
    for name, row in found["rows"].items():
        theirs, ours = (1e3 * statistics.median(row[side]) for side in ("mmrotate", "mmext"))
        goal = row["goal"] and _goal(box, row["goal"], theirs / ours >= row["goal"])
        lines.append(
            f"{name}: {ours:.1f} ms against {theirs:.1f}, {theirs / ours:.2f} times as fast."
            f"{goal or ''}"
        )
    return "\n".join(lines)

"""Log folders with records that a test chooses."""

from mmext.hooks.records import append_records

SITE = {"op": "conv", "direction": "forward", "layer": "neck", "dtype": "float32", "device": "cpu"}


def call(iteration, **fields):
    """At 2 ms: 2 GB/s of a peak of 20, and 10 GFLOP/s of a peak of 40."""
    work = {"calls": 1, "ms": 2.0, "bytes": 4_000_000, "flops": 20_000_000, "step_ms": 10.0}
    rates = {"io_efficiency": 0.1, "compute_efficiency": 0.25}
    return {"iter": iteration, "phase": "train", **SITE, "shapes": [], **work, **rates, **fields}


def step(iteration, **fields):
    times = {"data_ms": 5.0, "step_ms": 10.0, "operators_ms": 2.0, "optimizer_ms": 1.0}
    return {"iter": iteration, "phase": "train", **times, **fields}


def check(iteration, **fields):
    diffs = {"diff1": 1e-7, "diff2": 2e-7, "diff3": 3e-6, "diff3_rel": 1e-4, "diff4": 0.5}
    result = {**diffs, "threshold": 1e-5, "passed": True}
    return {"iter": iteration, "phase": "train", **SITE, **result, **fields}


def score(iteration, **metrics):
    return {"iter": iteration, "phase": "train", "metrics": metrics}


def event(iteration, kind, message="Something happened.", **fields):
    return {"iter": iteration, "phase": "train", "kind": kind, "message": message, **fields}


def write_run(folder, rank=0, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in files.items():
        append_records(str(folder), name, rank, records)
    return folder


def layer(iteration, name, ms, direction="forward", **fields):
    line = call(iteration, layer=name, ms=ms, direction=direction, type="Conv2d", saved_bytes=0)
    return {**line, **fields}

import io
import json
import mmap
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from mmext import apis, ops
from mmext.benchmark.agreement import agreement
from mmext.benchmark.goals import goals
from mmext.benchmark.memory import peak_memory
from mmext.benchmark.peers import start_peers
from mmext.benchmark.rows import Measurement, Row
from mmext.benchmark.runner import BenchmarkRunner
from mmext.benchmark.selection import select
from mmext.benchmark.tables import render
from mmext.benchmark.worker import wire
from mmext.benchmark.worker.job import flatten
from mmext.benchmark.workloads import workloads
from mmext.cli.main import main
from mmext.ops.runtime import registry
from mmext.ops.runtime.observers import observing
from mmext.ops.spec import no_reference

CPU = torch.device("cpu")
BRIEF = {"rounds": 2, "seconds": 1e-4, "find_peers": False}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# It has Paddle's prior_box, on NumPy alone. A file beside it says how to misbehave.
FAKE_PADDLE = """
import os, pathlib, sys, time
from types import SimpleNamespace as Space
import numpy as np

assert not {"torch", "mmext"} & set(sys.modules)
__version__ = "0.fake"
set_device, zeros = print, np.zeros
base = Space(core=Space(set_num_threads=print))
calls = 0

def prior_box(cells, image, least, most, ratios, variance, flip, clip, steps, offset, order):
    global calls
    calls += 1
    fault = pathlib.Path(__file__).with_name("fault").read_text()
    if fault == "crash" or (fault == "crash later" and calls > 1):
        print("last words", flush=True)
        os._exit(3)
    if fault == "hang":
        time.sleep(600)
    if fault == "raise":
        raise ValueError("a | b")
    sides = [[least[0]] * 2, [(least[0] * most[0]) ** 0.5] * 2]
    sides += [[least[0] * a**0.5, least[0] / a**0.5] for r in ratios for a in (r, 1 / r)]
    ys, xs = (np.indices(cells.shape[2:]) + offset) * steps[0]
    centres, halves = np.stack([xs, ys], -1)[:, :, None], np.array(sides) / 2
    boxes = np.concatenate([centres - halves, centres + halves], -1) / (image.shape[:1:-1] * 2)
    boxes = boxes.clip(0, 1) * (1.01 if fault == "wrong" else 1)
    return [Space(numpy=array.copy) for array in (boxes, np.broadcast_to(variance, boxes.shape))]

vision = Space(ops=Space(prior_box=prior_box))
"""


@pytest.fixture
def fault(tmp_path, monkeypatch):
    (tmp_path / "paddle.py").write_text(FAKE_PADDLE)
    (tmp_path / "fault").write_text("")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return tmp_path / "fault"


@pytest.fixture
def bench(fault):
    with ExitStack() as stack:
        peers, _ = start_peers({"paddle": sys.executable}, False, CPU, stack)
        yield BenchmarkRunner(CPU, peers, rounds=2, seconds=1e-4, limit=60)


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(registry, "_SPECS", dict(registry._SPECS))

    def register(name, kernel, reference=torch.neg):
        def samples(dtype, device):
            return [(torch.ones(count, dtype=dtype, device=device),) for count in (2, 9, 0)]

        ops.register_op(
            ops.OpSpec(name, kernel, reference, lambda x: ops.Cost(x.nbytes, len(x)), samples)
        )

    return register


def test_the_command_with_a_peer(fault, tmp_path, capsys):
    flags = ["--size", "small", "--rounds", "3", "--seconds", "1e-4", "--no-local-peers"]
    flags += ["--instruction-set", ",".join(ops.instruction_sets()), "--out", str(tmp_path)]
    words = ["prior_box", "filter [4,16"]
    assert main(["benchmark", *words, "--peer", f"paddle={sys.executable}", *flags]) == 0
    printed = capsys.readouterr()
    assert "[3/3] prior_box" in printed.err
    assert "mmcv left out; torchvision left out; paddle 0.fake" in printed.out

    saved = json.loads((tmp_path / "benchmark.json").read_text())
    assert (saved["version"], saved["complete"]) == (1, True)
    assert len(saved["rows"]) == 3 * len(ops.instruction_sets())
    rotation, priors = saved["rows"][0], saved["rows"][-1]
    assert rotation["peers"]["paddle"]["status"] == "lacks"
    assert priors["bytes"] == 2 * 4 * 4 * 4
    for timing in (priors["mmext"], *priors["peers"].values(), rotation["plain"]["copy"]):
        assert timing["median_ms"] == sorted(timing["turns_ms"])[1]
    assert "| prior_box | SSD300, last level | forward |" in (tmp_path / "benchmark.md").read_text()
    assert ElementTree.parse(tmp_path / "benchmark.svg").getroot().tag.endswith("svg")


def test_it_needs_torch_alone(tmp_path):
    absent = ["mmcv", "mmdet", "mmengine", "rich", "matplotlib", "numpy", "torchvision", "paddle"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "from mmext.cli.main import main; sys.exit(main(sys.argv[1:]))"
    )
    flags = ["roi_pool", "--size", "small", "--seconds", "1e-4", "--out", tmp_path]
    done = subprocess.run([sys.executable, "-c", code, "benchmark", *flags], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"There is no chart: it needs Matplotlib" in done.stderr
    assert b"mmcv not installed" in done.stdout
    assert sorted(os.listdir(tmp_path)) == ["benchmark.json", "benchmark.md"]


def test_every_kernel_is_reached_by_a_small_workload():
    reached = set()
    for case in select([], CPU, sizes=["small"]):
        job = case.workload.job(case.passes, torch.float32, case.layout, CPU)
        with observing(lambda call: reached.add(call.spec)):
            results = flatten(case.workload.prepare(job)())
        assert all(result.isfinite().all() for result in results), case
    assert reached == set(ops.registered_ops())


def test_each_large_workload_names_a_standard_one():
    every = workloads()
    assert len({(w.operator, w.name, w.passes) for w in every}) == len(every)
    standard = {(w.operator, w.name) for w in every if w.size == "standard"}
    assert {(w.operator, w.grown_from) for w in every if w.grown_from} == standard


def test_full_is_every_setting_and_a_flag_narrows_it():
    cases = select(["roi_pool"], CPU, True, threads=[1, 3])
    assert len({str(case) for case in cases}) == 3 * 2 * 4 * 2 * 2
    assert set(cases[0].instruction_sets) == set(ops.instruction_sets())
    headline = {(c.workload.size, *c[2:]) for c in select(["roi_pool", "nms"], CPU)}
    threads, best = torch.get_num_threads(), (ops.instruction_set(),)
    assert headline == {("standard", "float32", "contiguous", threads, best)}


def test_each_row_runs_in_its_own_setting(register, tmp_path):
    seen = set()

    def kernel(x):
        seen.add((len(x), x.dtype, torch.get_num_threads(), ops.instruction_set()))
        return -x

    register("mine $|", kernel, no_reference)
    before = torch.get_num_threads()
    bench = BenchmarkRunner(CPU, [], rounds=1, seconds=1e-4, limit=1)
    for case in select(["mine"], CPU, True, dtypes=["float64"], threads=[1, 2]):
        assert all(row.mmext.median_ms and row.flops == 9 for row in bench.measure(case))
    assert seen == {(9, torch.float64, n, name) for n in (1, 2) for name in ops.instruction_sets()}
    assert torch.get_num_threads() == before


def test_a_wrong_or_failing_operator_gets_no_time(register, tmp_path, capsys):
    register("mine wrong", torch.abs)
    register("mine broken", lambda x: x.view(-1, 7))
    register(r"mine $\right$ |", torch.neg)
    result = apis.benchmark("mine", out=tmp_path, **BRIEF)
    assert [row.mmext.status for row in result.rows] == ["differs", "failed", "timed"]
    assert [row.mmext.median_ms for row in result.rows[:2]] == [None, None]
    assert r"| mine $\\right$ \| |" in (tmp_path / "benchmark.md").read_text()
    assert main(["benchmark", "wrong", "--no-local-peers", "--out", str(tmp_path)]) == 1
    assert "from the reference" in capsys.readouterr().out
    assert not (tmp_path / "benchmark.svg").exists()


@pytest.mark.parametrize(
    ("kind", "status", "note"),
    [
        ("wrong", "differs", "0.01 of the mean value"),
        ("raise", "failed", "ValueError: a | b"),
        ("crash", "crashed", "exit status 3, after printing: last words"),
        ("crash later", "crashed", "exit status 3"),
        ("hang", "too slow", "stopped after 0.2 s"),
    ],
)
def test_a_peers_fault_is_reported_and_the_run_goes_on(bench, fault, kind, status, note):
    (case,) = select(["prior_box"], CPU, sizes=["small"])
    fault.write_text(kind)
    bench.limit = 0.2 if kind == "hang" else 60
    (row,) = bench.measure(case)
    timing = row.peers["paddle"]
    assert (timing.status, timing.median_ms, row.fastest_peer()) == (status, None, None)
    assert note in timing.note
    assert len(row.mmext.turns_ms) == 2

    fault.write_text("")
    bench.limit = 60
    assert len(bench.measure(case)[0].peers["paddle"].turns_ms) == 2


def test_a_peer_that_would_take_minutes_is_not_run(bench, fault):
    standard, large = select(["prior_box"], CPU, sizes=["standard", "large"])
    bench.measure(standard)[0].peers["paddle"].median_ms = 7000
    fault.write_text("crash")
    timing = bench.measure(large)[0].peers["paddle"]
    assert (timing.status, timing.note) == ("too slow", "not run: it would take 70 s or more")


@on_linux
def test_a_peer_is_frozen_between_turns_and_gone_afterwards(bench):
    (peer,) = bench.peers
    pid = peer._process.pid
    assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
    peer.close()
    assert not Path(f"/proc/{pid}").exists()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int32])
def test_a_peer_gets_the_same_tensors(dtype):
    maps = (torch.arange(24).view(1, 2, 3, 4) * 1.1).to(dtype, memory_format=torch.channels_last)
    tensors, stream = [maps, maps.contiguous(), maps[:0].flatten(), maps.max()], io.BytesIO()
    wire.send(stream, {"args": [wire.from_torch(tensor) for tensor in tensors]})
    for sent, got in zip(tensors, wire.receive(io.BytesIO(stream.getvalue()))["args"], strict=True):
        torch.testing.assert_close(wire.to_torch(got, CPU), sent, rtol=0, atol=0, check_stride=True)
    with pytest.raises(EOFError):
        wire.receive(io.BytesIO(stream.getvalue()[:-1]))


def test_a_few_wrong_values_are_noted_and_many_are_a_disagreement():
    ours = torch.full([100_000], 0.5)
    theirs = ours.clone()
    theirs[:2] = 0
    assert agreement([ours], [theirs], "float32") == (True, "2 of 100000 values differ")
    for wrong in (ours * 1.001, ours[1:], ours.where(theirs > 0, torch.nan)):
        assert not agreement([ours], [wrong], "float32")[0]


def test_suppression_may_flip_at_the_threshold():
    keep = torch.arange(1000)
    rows = torch.stack([keep * 100.0, keep / 1000], 1)

    def against(rows_too, keep_too):
        return agreement([rows, keep], [rows_too, keep_too], "float32", is_nms=True)

    assert against(rows.flip(0), keep.flip(0)) == (True, "")
    assert against(rows[2:], keep[2:])[0]
    assert "2 boxes are kept by one side only" in against(rows[2:], keep[2:])[1]
    assert not against(rows[20:], keep[20:])[0]
    assert not against(rows * torch.tensor([1, 0.9]), keep)[0]


@on_linux
def test_memory_that_torch_never_sees_is_counted():
    def run():
        with mmap.mmap(-1, 30_000_000, flags=mmap.MAP_PRIVATE) as scratch:
            torch.frombuffer(scratch, dtype=torch.uint8).fill_(1)
            return torch.ones(10_000_000, dtype=torch.uint8)

    run()
    assert peak_memory(run, CPU) == pytest.approx((40e6, 30e6), abs=4e6)
    assert peak_memory(list, CPU)[0] < 4e6


def timed(ms):
    timing = Measurement()
    timing.add(ms)
    return timing


def row_of(name, ms, instruction_set="avx512", grown_from=None, **fields):
    size = "large" if grown_from else "standard"
    setting = ("forward", "float32", "contiguous", 2, instruction_set)
    return Row("deform_conv2d", name, size, grown_from, *setting, timed(ms), **fields)


def test_goals_count_the_faster_peer_and_half_for_avx2():
    peers = {"mmcv": timed(100), "torchvision": timed(50), "reference": timed(1)}
    rows = [
        row_of("a", 10, peers=peers, plain={"convolution": timed(8)}),
        row_of("a", 10, "avx2", peers=peers),
        row_of("a", 10, "avx2", peers={**peers, "torchvision": Measurement("crashed")}),
    ]
    found = [(goal.value, goal.bound, goal.met) for goal in goals(rows)]
    assert found == [(5, 8, False), (1.25, 1.5, True), (5, 4, True), (None, 4, None)]


def test_the_tables_show_growth_and_a_faster_peer():
    base = row_of("a", 10, flops=5, peak_bytes=4e6, extra_bytes=1e6, peers={"mmcv": timed(5)})
    large = row_of("b", 120, grown_from="a", flops=50, peak_bytes=32e6, extra_bytes=2e6)
    machine = dict.fromkeys(["mmext", "torch", "compiler", "device", "variables", "peers"], {})  # noqa: RUF024
    text = render(machine, [base, large], markdown=True)
    assert "| deform_conv2d | b | forward | 10.0 | 12.0 | 8.00 | 1.0 | 2.0 |" in text
    assert "slower than a peer in 1 of 1 rows" in text
    assert "| deform_conv2d | a | forward | mmcv | 0.500 |" in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["nothing"], "No workload has 'nothing'"),
        (["nms", "--layout", "channels_last"], "No workload fits"),
        (["--dtype", "int8"], "--dtype takes float32"),
        (["--threads", "0"], "--threads takes positive"),
        (["--instruction-set", "sve"], "--instruction-set takes"),
        (["--rounds", "0"], "--rounds must be a positive"),
        (["--peer", "mmcv"], "--peer takes NAME=PYTHON"),
        (["--peer", "caffe=python"], "--peer knows mmcv"),
        (["--peer", "mmcv=absent/python"], "The peer mmcv did not start"),
        (["--device", "cuda:99"], "There is no cuda:99"),
        (["--import", "absent_module"], "Cannot import absent_module"),
        (["--out", __file__], "Name another with --out"),
    ],
)
def test_mistakes(flags, message, capsys):
    assert main(["benchmark", "--no-local-peers", *flags]) == 1
    assert message in capsys.readouterr().err

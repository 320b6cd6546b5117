import gc
import json
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from torch.autograd.profiler_util import FunctionEvent

from mmext.hooks import OpProfilerHook
from mmext.hooks.base import overhead, watched_step
from mmext.hooks.op_accuracy import call_checks
from mmext.hooks.op_profiler import layer_watch, step_times
from mmext.hooks.op_profiler.torch_times import kind_of
from mmext.ops.runtime import timer
from mmext.ops.runtime.peaks import forget_peaks, peak_bandwidth, peak_flops
from mmext.ops.runtime.timer import Timer
from tests.hooks.faults import planted
from tests.hooks.toy import Toy, hook_of, make_runner, read_log, read_records

EVERY_ITERATION = {"type": "mmext.OpProfilerHook", "interval": 1, "warmup": 0}


class Clock:
    """Each reading takes a microsecond, and nothing else takes any time unless a test adds it."""

    now = 0.0

    def perf_counter(self):
        self.now += 1e-6
        return self.now

    def wait(self, ms):
        self.now += ms / 1e3


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (timer, overhead, step_times, watched_step, layer_watch):
        monkeypatch.setattr(module, "time", clock)
    # The peaks are cached for the process, and must not be measured by this clock.
    monkeypatch.setattr("mmext.hooks.op_profiler.hook.peak_bandwidth", lambda *_: 1e9)
    monkeypatch.setattr("mmext.hooks.op_profiler.hook.peak_flops", lambda *_: 1e9)
    return clock


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    runner = make_runner(tmp_path_factory.mktemp("run"), [dict(EVERY_ITERATION, trace=True)])
    runner.train()
    runner.test()
    return runner


def test_a_record_has_every_field(finished):
    (record,) = read_records(
        finished.log_dir, "op_profile", phase="train", iter=1, layer="first", direction="forward"
    )
    measured = ["ms", "bytes", "flops", "io_efficiency", "compute_efficiency", "step_ms"]
    assert all(record.pop(name) > 0 for name in measured)
    assert record.pop("shapes")[0] == [2, 2, 8, 8]
    assert record == {
        "version": 1,
        "iter": 1,
        "phase": "train",
        "rank": 0,
        "op": "deform_conv2d",
        "direction": "forward",
        "layer": "first",
        "dtype": "float32",
        "device": "cpu",
        "calls": 1,
    }


@pytest.mark.parametrize("checkpointed", [False, True])
def test_both_directions_name_their_layer(tmp_path, checkpointed):
    runner = make_runner(tmp_path, [dict(EVERY_ITERATION)], model=Toy(checkpointed=checkpointed))
    runner.train()
    for direction in ("forward", "backward"):
        records = read_records(
            runner.log_dir, "op_profile", phase="train", iter=2, direction=direction
        )
        weights = {(r["layer"], r["op"], [4, 2, 3, 3] in r["shapes"]) for r in records}
        expected = {("first", "deform_conv2d", True), ("second", "deform_conv2d", False)}
        if direction == "forward":
            expected.add(("head", "box_iou_rotated", False))
        assert weights == expected


def test_every_phase_is_covered(finished):
    def iterations(phase):
        return [
            r["iter"]
            for r in read_records(finished.log_dir, "op_profile", phase=phase, layer="head")
        ]

    assert iterations("train") == [1, 2, 3, 4, 5, 6]
    assert iterations("val") == iterations("test") == [1, 2, 3]
    assert read_records(finished.log_dir, "op_profile", phase="val")[0]["train_iter"] == 6


def test_the_table_and_the_log_agree_with_the_records(finished):
    table = hook_of(finished, OpProfilerHook).table()
    records = read_records(finished.log_dir, "op_profile", phase="train", direction="backward")
    (row,) = [line.split() for line in table.splitlines() if "backward" in line]
    assert row[:3] == ["deform_conv2d", "backward", "4.0"]
    assert float(row[3]) == pytest.approx(sum(r["ms"] for r in records) / 6, abs=0.006)

    log = read_log(finished)
    assert table in log
    lines = log.splitlines()
    assert "deform_conv2d_backward_ms: " in next(line for line in lines if "Epoch(train)" in line)
    assert "box_iou_rotated_ms: " in next(line for line in lines if "toy/images" in line)


def test_warmup_and_interval_choose_the_iterations(tmp_path):
    hooks = [{"type": "mmext.OpProfilerHook", "interval": 3, "warmup": 2}]
    runner = make_runner(tmp_path, hooks, train_cfg={"by_epoch": False, "max_iters": 3})
    runner.train()
    records = read_records(runner.log_dir, "op_profile", phase="train", layer="head")
    assert [r["iter"] for r in records] == [3]

    runner = make_runner(tmp_path / "epochs", hooks, epochs=3)
    runner.train()
    records = read_records(runner.log_dir, "op_profile", phase="train", layer="head")
    assert [r["iter"] for r in records] == [3, 6, 9]
    assert "No test iteration" in hook_of(runner, OpProfilerHook).table("test")


def test_the_time_of_checks_is_left_out(tmp_path, monkeypatch, clock):
    real_check = call_checks.check

    def slow_check(*args, **kwargs):
        clock.now += 3600
        return real_check(*args, **kwargs)

    monkeypatch.setattr(call_checks, "check", slow_check)
    runner = make_runner(tmp_path, [dict(EVERY_ITERATION), {"type": "mmext.OpAccuracyHook"}])
    runner.train()
    assert clock.now > 3600
    assert all(0 < r["step_ms"] < 1000 for r in read_records(runner.log_dir, "op_profile"))


def test_a_planted_delay_shows_in_its_layers_row(tmp_path, clock):
    def slow_in_first(output, args):
        clock.wait(40 if args[0].shape[1] == 2 else 0)
        return output

    runner = make_runner(tmp_path, [dict(EVERY_ITERATION, torch_interval=0)])
    with planted("deform_conv2d", "forward", slow_in_first):
        runner.train()
    records = read_records(runner.log_dir, "op_profile", phase="train", iter=2)
    slow = [(r["layer"], r["direction"], round(r["ms"])) for r in records if r["ms"] > 1]
    assert slow == [("first", "forward", 40)]
    assert "The bottleneck is deform_conv2d, with 100%" in read_log(runner)


def test_data_and_optimiser_are_timed_and_other_hooks_are_not(tmp_path, clock):
    class SlowData(list):
        def __getitem__(self, index):
            clock.wait(70)
            return super().__getitem__(index)

    class SlowHook(Hook):
        priority = "LOWEST"

        def after_train_iter(self, *args, **kwargs):
            clock.wait(1000)

    batches = SlowData([{"inputs": torch.ones(2, 2, 8, 8)}] * 3)
    hooks = [dict(EVERY_ITERATION, torch_interval=0), SlowHook()]
    runner = make_runner(tmp_path, hooks, batches=batches)
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.optim_wrapper.optimizer.register_step_post_hook(lambda *_: clock.wait(20))
    runner.model.register_forward_hook(lambda *_: clock.wait(10))
    runner.train()
    steps = read_records(runner.log_dir, "step_profile", phase="train")
    times = [[round(s[f"{part}_ms"]) for part in ("data", "step", "optimizer")] for s in steps]
    assert times == [[70, 30, 20]] * 6
    assert "bottleneck is data loading, with 70% of the 100." in read_log(runner)


@pytest.mark.parametrize("phase", ["train", "val", "test"])
def test_the_table_sums_to_the_step(finished, phase):
    lines = hook_of(finished, OpProfilerHook).table(phase).splitlines()[3:-1]
    rows = [(line.split("  ")[0], float(line.split()[-2])) for line in lines]
    *parts, (_, step), (_, data), (_, whole) = rows
    steps = read_records(finished.log_dir, "step_profile", phase=phase)
    assert step == pytest.approx(sum(s["step_ms"] for s in steps) / len(steps), abs=0.01)
    assert sum(ms for _, ms in parts) == pytest.approx(step, abs=0.005 * len(rows))
    assert step + data == pytest.approx(whole, abs=0.02)
    assert {"torch elementwise and other", "Python and waiting"} <= dict(parts).keys()
    assert ("optimiser" in dict(parts)) == (phase == "train")


def test_torchs_operators_leave_out_the_checks_and_the_kernels(tmp_path):
    hooks = [dict(EVERY_ITERATION, torch_interval=4), {"type": "mmext.OpAccuracyHook"}]
    runner = make_runner(tmp_path, hooks)
    runner.train()
    steps = read_records(runner.log_dir, "step_profile", phase="train")
    timed = {step["iter"]: step["torch_ms"] for step in steps if "torch_ms" in step}
    assert list(timed) == [1, 5]
    # The kernel and its reference multiply matrices. The model itself does not.
    kinds = {"elementwise and other", "copy and index", "reduction and sorting"}
    assert [set(times) for times in timed.values()] == [kinds] * 2


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("convolution_backward", "convolution"),
        ("conv2d", "convolution"),
        ("linear", "matrix product"),
        ("native_batch_norm_backward", "normalisation"),
        ("upsample_bilinear2d", "pooling and resizing"),
        ("_to_copy", "copy and index"),
        ("linalg_vector_norm", "reduction and sorting"),
        ("relu_", "elementwise and other"),
    ],
)
def test_kinds(name, kind):
    assert kind_of(f"aten::{name}") == kind


def test_the_trace_names_each_call_by_its_layer(finished):
    events = json.loads(Path(finished.log_dir, "op_trace.train.json").read_text())["traceEvents"]
    calls = sorted((e for e in events if "layer" in e.get("args", {})), key=lambda e: e["ts"])
    assert [call["name"] for call in calls] == [
        "deform_conv2d forward in first",
        "box_iou_rotated forward in head",
        *["deform_conv2d forward in second"] * 3,
        *["deform_conv2d backward in second"] * 3,
        "deform_conv2d backward in first",
    ]
    # What a kernel calls is left out, since there may be millions of such events.
    for call in calls:
        inside = [e for e in events if 0 < e.get("ts", 0) - call["ts"] < call["dur"]]
        assert inside == []
    assert any(event["name"] == "aten::mean" and event["ts"] > calls[4]["ts"] for event in events)


def test_torchs_events_do_not_wait_for_a_collection(tmp_path):
    gc.collect()
    gc.disable()
    try:
        make_runner(tmp_path, [EVERY_ITERATION]).test()
        assert not [kept for kept in gc.get_objects() if type(kept) is FunctionEvent]
    finally:
        gc.enable()


def test_it_gives_way_to_mmengines_profiler(tmp_path):
    runner = make_runner(tmp_path, [EVERY_ITERATION, {"type": "ProfilerHook"}])
    runner.train()
    assert "ProfilerHook has it" in read_log(runner)
    assert not any("torch_ms" in step for step in read_records(runner.log_dir, "step_profile"))


def test_peaks_are_measured_once_and_draw_no_random_numbers(monkeypatch):
    state = torch.get_rng_state()
    first = peak_bandwidth("cpu", 3_000_000), peak_flops("cpu", "float64")
    assert torch.equal(state, torch.get_rng_state())
    monkeypatch.delattr(Timer, "mark")
    assert (peak_bandwidth("cpu", 3_100_000), peak_flops("cpu", "float64")) == first


def test_forgotten_peaks_are_measured_again(monkeypatch):
    peak_flops("cpu", "float32"), peak_bandwidth("cpu", 4096)
    forget_peaks()
    monkeypatch.setattr(Timer, "ms", lambda self: 1000.0)
    try:
        assert (peak_flops("cpu", "float32"), peak_bandwidth("cpu", 4096)) == (2**27, 4096)
    finally:
        forget_peaks()

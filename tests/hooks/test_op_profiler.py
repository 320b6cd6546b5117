import pytest
import torch

from mmext.hooks import OpProfilerHook
from mmext.hooks.peaks import peak_bandwidth, peak_flops
from mmext.ops.observers import Timer
from tests.hooks.toy import Toy, hook_of, make_runner, read_log, read_records

EVERY_ITERATION = {"type": "mmext.OpProfilerHook", "interval": 1, "warmup": 0}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    runner = make_runner(tmp_path_factory.mktemp("run"), [dict(EVERY_ITERATION)])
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


def test_the_time_of_checks_is_left_out(tmp_path, monkeypatch):
    from mmext.hooks import op_accuracy, watched_step

    class Clock:
        now = 0.0

        def perf_counter(self):
            self.now += 1e-3
            return self.now

    clock, real_check = Clock(), op_accuracy.check

    def slow_check(*args, **kwargs):
        clock.now += 3600
        return real_check(*args, **kwargs)

    monkeypatch.setattr(watched_step, "time", clock)
    monkeypatch.setattr(op_accuracy, "check", slow_check)
    runner = make_runner(tmp_path, [dict(EVERY_ITERATION), {"type": "mmext.OpAccuracyHook"}])
    runner.train()
    assert clock.now > 3600
    assert all(0 < r["step_ms"] < 1000 for r in read_records(runner.log_dir, "op_profile"))


def test_peaks_are_measured_once_and_draw_no_random_numbers(monkeypatch):
    state = torch.get_rng_state()
    first = peak_bandwidth("cpu", 3_000_000), peak_flops("cpu", "float64")
    assert torch.equal(state, torch.get_rng_state())
    monkeypatch.delattr(Timer, "mark")
    assert (peak_bandwidth("cpu", 3_100_000), peak_flops("cpu", "float64")) == first

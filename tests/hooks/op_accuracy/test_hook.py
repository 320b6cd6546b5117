from pathlib import Path

import pytest
import torch

from mmext import ops
from mmext.hooks import OpAccuracyError, OpAccuracyHook
from mmext.hooks.op_accuracy import call_checks
from mmext.utils import UserError
from tests.hooks.faults import planted, slightly_off
from tests.hooks.toy import BFLOAT16, Toy, hook_of, make_runner, read_log, read_records


def hooks(**settings):
    return [{"type": "mmext.OpAccuracyHook", "interval": 1, **settings}]


@pytest.mark.parametrize("settings", [{}, {"optim_wrapper": BFLOAT16}], ids=["float32", "bfloat16"])
def test_a_clean_run_raises_no_alarm(tmp_path, settings):
    runner = make_runner(tmp_path, hooks(on_failure="raise"), **settings)
    runner.train()
    records = read_records(runner.log_dir, "op_accuracy")
    assert {(r["phase"], r["op"], r["direction"]) for r in records} == {
        ("train", "deform_conv2d", "forward"),
        ("train", "deform_conv2d", "backward"),
        ("train", "box_iou_rotated", "forward"),
        ("val", "deform_conv2d", "forward"),
        ("val", "box_iou_rotated", "forward"),
    }
    assert ("bfloat16" in {r["dtype"] for r in records}) == bool(settings)
    assert all(r["passed"] is True for r in records)
    assert set(records[0]) == {
        *("version", "iter", "phase", "rank", "op", "direction", "layer", "shapes", "dtype"),
        *("device", "diff1", "diff2", "diff3", "diff3_rel", "diff4", "passed", "threshold"),
        "error",
    }
    assert read_records(runner.log_dir, "events") == []
    assert hook_of(runner, OpAccuracyHook).table() in read_log(runner)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_planted_fault_is_named(tmp_path, direction):
    runner = make_runner(tmp_path, hooks(interval=50))
    with planted("deform_conv2d", direction, slightly_off):
        runner.train()
    events = read_records(runner.log_dir, "events", phase="train")
    assert {(e["kind"], e["op"], e["direction"], e["iter"]) for e in events} == {
        ("op_mismatch", "deform_conv2d", direction, 1)
    }
    assert events[0]["diff1"] == pytest.approx(1e-3, rel=0.01)
    assert f"deform_conv2d {direction} in {events[0]['layer']} " in events[0]["message"]
    assert events[0]["message"] in read_log(runner)
    assert runner.iter == 6


def test_raising_stops_the_run_before_a_checkpoint(tmp_path):
    every_iteration = {"type": "CheckpointHook", "interval": 1, "by_epoch": False}
    runner = make_runner(
        tmp_path, hooks(on_failure="raise"), default_hooks={"checkpoint": every_iteration}
    )
    with (
        planted("deform_conv2d", "forward", slightly_off),
        pytest.raises(OpAccuracyError, match=r"deform_conv2d forward in first .*iteration 1\)"),
    ):
        runner.train()
    assert read_records(runner.log_dir, "events")
    assert not list(tmp_path.glob("*.pth"))


def test_a_threshold_holds_for_its_operator_alone(tmp_path):
    runner = make_runner(tmp_path, hooks(thresholds={"deform_conv2d": 1e-2}))
    with (
        planted("deform_conv2d", "forward", slightly_off),
        planted("box_iou_rotated", "forward", slightly_off),
    ):
        runner.train()
    assert {e["op"] for e in read_records(runner.log_dir, "events")} == {"box_iou_rotated"}


def test_a_nan_is_a_failure_in_strict_json(tmp_path):
    runner = make_runner(tmp_path, hooks())
    with planted("box_iou_rotated", "forward", lambda output, args: output * torch.nan):
        runner.test()
    record = read_records(runner.log_dir, "op_accuracy", op="box_iou_rotated")[0]
    assert (record["passed"], record["diff1"], record["phase"]) == (False, None, "test")


def test_few_calls_are_checked_but_each_gets_its_turn(tmp_path):
    runner = make_runner(tmp_path, hooks(max_calls=1))
    runner.train()
    for direction in ("forward", "backward"):
        records = read_records(
            runner.log_dir, "op_accuracy", phase="train", op="deform_conv2d", direction=direction
        )
        assert [r["iter"] for r in records] == [1, 2, 3, 4, 5, 6]
        assert len({(r["layer"], str(r["shapes"])) for r in records[:4]}) == 4


def test_a_reference_that_fails_is_reported_and_training_goes_on(tmp_path, monkeypatch):
    def out_of_memory(*args, **kwargs):
        raise MemoryError("no room")

    monkeypatch.setattr(call_checks, "check", out_of_memory)
    runner = make_runner(tmp_path, hooks(interval=50, on_failure="raise"))
    runner.train()
    assert {e["kind"] for e in read_records(runner.log_dir, "events")} == {"check_error"}
    assert "could not be checked: MemoryError: no room" in read_log(runner)


def test_a_threshold_for_no_operator_is_refused_at_the_start(tmp_path):
    runner = make_runner(tmp_path, hooks(thresholds={"deform_conv": 1e-3}))
    with pytest.raises(UserError, match=r"'deform_conv', which is not an operator.*deform_conv2d"):
        runner.train()


def test_a_diverged_run_is_reported_once_per_phase(tmp_path):
    runner = make_runner(tmp_path, hooks())
    runner.model.first.weight.data.fill_(torch.nan)
    runner.train()
    events = read_records(runner.log_dir, "events", kind="not_finite")
    assert [(e["phase"], e["op"], e["inputs_finite"]) for e in events] == [
        ("train", None, False),
        ("val", "deform_conv2d", False),
    ]
    assert "The weight first.weight was not finite before" in events[0]["message"]
    assert events[0]["layer"] == "first"
    assert events[0]["message"] in read_log(runner)
    assert "calls passed." not in read_log(runner)


def test_a_wrong_index_is_named(tmp_path):
    def one_tap_astray(output, args):
        output = output.clone()
        output[1, :, 0, 0] = output[1, :, 0, 1]
        return output

    model = Toy()
    table = ops.rotation_indices(1, 4, 3)
    model.first.register_forward_hook(
        lambda layer, *_: (ops.active_rotated_filter(layer.weight[:, :, None], table), None)[1]
    )
    runner = make_runner(tmp_path, hooks(interval=50), model=model)
    with planted("active_rotated_filter", "forward", one_tap_astray):
        runner.train()
    (event,) = read_records(runner.log_dir, "events", phase="train")
    assert (event["op"], event["layer"], event["iter"]) == ("active_rotated_filter", "first", 1)


@pytest.mark.parametrize("settings", [{}, {"optim_wrapper": BFLOAT16}], ids=["float32", "bfloat16"])
def test_a_fault_in_half_precision_shows_only_there(tmp_path, settings):
    runner = make_runner(tmp_path, hooks(interval=50), **settings)
    with planted(
        "deform_conv2d", "forward", lambda y, args: y * (1.05 - (args[0].itemsize > 2) / 20)
    ):
        runner.train()
    found = {(e["op"], e["dtype"], e["iter"]) for e in read_records(runner.log_dir, "events")}
    assert found == ({("deform_conv2d", "bfloat16", 1)} if settings else set())


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_fallback_trains_as_a_sound_kernel_would(tmp_path, direction):
    def weights(on_failure, spoil):
        torch.manual_seed(0)
        runner = make_runner(tmp_path / on_failure, hooks(interval=50, on_failure=on_failure))
        with planted("deform_conv2d", direction, spoil):
            runner.train()
        return runner, runner.model.first.weight

    _, sound = weights("raise", lambda output, args: output)
    _, spoilt = weights("warn", lambda output, args: output * 2)
    runner, rescued = weights("fallback", lambda output, args: output * 2)
    assert torch.equal(rescued, sound)
    assert not torch.allclose(spoilt, sound, atol=1e-4)
    events = read_records(runner.log_dir, "events")
    assert [event["kind"] for event in events] == ["op_mismatch", "fallback"]
    assert f"every call of deform_conv2d {direction} returns its reference's" in read_log(runner)


@pytest.mark.parametrize(("megabytes", "files"), [(200, 2), (0.012, 1), (0, 0)])
def test_failed_calls_are_saved_once_a_layer_and_within_the_limit(tmp_path, megabytes, files):
    runner = make_runner(tmp_path, hooks(max_saved_mb=megabytes))
    with planted("deform_conv2d", "forward", slightly_off):
        runner.train()
    saved = list(Path(runner.log_dir).glob("failed_calls/*"))
    assert len(saved) == files
    assert sum(path.stat().st_size for path in saved) <= megabytes * 2**20
    named = [event["replay"] for event in read_records(runner.log_dir, "events") if event["replay"]]
    assert {Path(runner.log_dir, name) for name in named} == set(saved)
    assert ("would exceed max_saved_mb" in read_log(runner)) == (files < 2)

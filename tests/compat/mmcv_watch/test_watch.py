"""Watching a compiled MMCV."""

import sys
from pathlib import Path

import pytest
import torch

from mmext import ops
from mmext.compat.compiled_mmcv.wrappers import compiled_extension
from mmext.compat.mmcv_adapters.base import ADAPTERS
from mmext.compat.mmcv_watch import mmcv_specs, watch_mmcv
from mmext.hooks.op_accuracy.replay import replay
from mmext.ops.runtime import observers
from mmext.ops.runtime.accuracy import check, measure, pair_with_reference
from mmext.ops.spec import no_reference
from tests.compat.mmcv_calls import CALLS, Pooled, leaf, names, operator, run, theirs, watched
from tests.hooks.toy import make_runner, read_records


def passes(call):
    return check(call.spec, call.args, call.outputs).passed


def test_every_adapter_has_a_case():
    assert {adapter.operator for adapter in ADAPTERS.values()} == {operator(case) for case in CALLS}


@pytest.mark.parametrize("case", CALLS)
def test_a_call_is_seen_checked_and_rerun_and_gives_the_same_bits(extension, case):
    plain = run(case)
    with watched() as calls:
        torch.testing.assert_close(run(case), plain, rtol=0, atol=0)
    backward = 2 if case == "deform_conv2d" else int(plain[0].requires_grad)
    assert [call.spec.direction for call in calls] == ["forward"] + ["backward"] * backward
    assert set(names(calls)) == {f"mmcv.{operator(case)}"}
    for call in calls:
        assert passes(call)
        assert call.spec.cost(*call.args).bytes > 0
        spec = mmcv_specs()[call.spec.name + "_backward" * (call.spec.direction == "backward")]
        with torch.no_grad():
            torch.testing.assert_close(spec.kernel(*call.args), call.outputs)


@pytest.mark.parametrize("case", CALLS)
def test_a_wrong_result_fails_its_check(extension, case):
    with watched() as calls:
        run(case)
    for call in calls:
        wrong = [o * 1.001 if o.is_floating_point() else o.flip(-1) for o in call.outputs]
        assert not check(call.spec, call.args, wrong).passed


@pytest.mark.parametrize("case", CALLS)
def test_outputs_that_an_observer_replaces_reach_the_caller(extension, case, monkeypatch):
    plain = run(case)

    def spoil_then_replace(spec, args):
        spoilt = [output.zero_() for output in spec.kernel(*args)]
        with observers.unobserved():
            right = observers.as_tuple(spec.reference(*args))
        return tuple(new.to(old.dtype) for new, old in zip(right, spoilt, strict=True))

    monkeypatch.setattr(observers, "call", spoil_then_replace)
    with watch_mmcv():
        torch.testing.assert_close(run(case), plain, rtol=1e-3, atol=1e-3)


def test_blocks_nest_and_give_every_function_back_after_an_error(extension):
    before = dict(vars(extension))
    with watched() as calls:
        with pytest.raises(ZeroDivisionError), watch_mmcv():
            run("nms", between=lambda: 1 / 0)
        run("nms")
    assert names(calls) == ["mmcv.nms"] * 2
    assert vars(extension) == before


def test_a_function_without_a_reference_is_timed(extension):
    with watched() as calls:
        groups = theirs.nms_match(torch.tensor([[0, 0, 2, 2, 0.5]]), 0.5)
    assert [group.tolist() for group in groups] == [[0]]
    (call,) = calls
    assert (call.spec.name, call.spec.reference) == ("mmcv.nms_match", no_reference)
    assert call.spec.cost(*call.args) == (20, 0)
    assert call.timer.ms() > 0


def test_a_call_in_another_form_reaches_mmcv_and_is_only_timed(extension):
    extension.roi_align_forward = lambda *args: args
    with watched() as calls:
        assert extension.roi_align_forward(1, 2) == (1, 2)
    assert [call.spec.reference for call in calls] == [no_reference]


def test_the_stand_in_is_left_alone():
    if compiled_extension(load=True) is not None:
        pytest.skip("a compiled MMCV is installed")
    before = dict(vars(sys.modules["mmcv._ext"]))
    with watched() as calls:
        assert vars(sys.modules["mmcv._ext"]) == before
        run("roi_align")
    assert names(calls) == ["roi_align"] * 2
    assert mmcv_specs() == {}


def test_a_rounding_that_changes_the_number_of_samples_is_no_alarm(extension):
    x = leaf(1, 2, 12, 12)
    rois = torch.tensor([[0, 1, 1, 5, 5.0]])  # Two samples a side in each bin, and no more.
    larger = rois.clone()
    larger[0, 3] = larger[0, 3].nextafter(torch.tensor(9.0))
    with watched() as calls:
        theirs.roi_align(x, rois, 2).sum().backward()
    for call in calls:
        args = (call.args[0], larger, *call.args[2:])
        assert (
            observers.as_tuple(call.spec.reference(*args))[0] - call.outputs[0]
        ).abs().max() > 0.01
        assert check(call.spec, args, call.outputs).passed
        args = (call.args[0], larger + torch.tensor([0, 0, 0, 0.01, 0]), *call.args[2:])
        assert not check(call.spec, args, call.outputs).passed


def test_an_offset_that_rounds_to_a_cells_border_is_no_alarm(extension):
    offset = torch.zeros(1, 2, 6, 6, requires_grad=True)
    with watched() as calls:
        theirs.deform_conv2d(leaf(1, 2, 6, 6), offset, leaf(2, 2, 1, 1)).sum().backward()
    call = calls[1]
    for shift, passed in ((-1e-8, True), (-1e-5, False)):
        moved = offset.detach().clone()
        moved[..., 1:, 1:] = shift
        args = (*call.args[:2], moved, *call.args[3:])
        assert check(call.spec, args, call.outputs).passed == passed


def test_mmcvs_record_of_a_maximum_is_no_alarm(extension):
    """It is -10000 in a bin without samples, and its point may lie just above the map."""
    x, rois = leaf(1, 1, 4, 4), torch.tensor([[0, 1, -0.5, 2, 0.5], [0, 2, 2, 2, 2]])
    spec = mmcv_specs()["mmcv.roi_align"]
    values = torch.stack([x[0, 0, 0, 1].detach(), torch.tensor(-1e4)]).view(2, 1, 1, 1)
    points = torch.tensor([[-0.5, 1], [-1, -1]]).view(2, 2, 1, 1)
    assert check(spec, (x, rois, [1, 1], 1.0, 0, "max", True), (values, points)).passed
    grad = torch.zeros(1, 1, 4, 4)
    grad[0, 0, 0, 1] = 1
    args = (torch.ones(2, 1, 1, 1), rois, points, [1, 1, 4, 4], False, 1.0, 0, True)
    assert check(mmcv_specs()["mmcv.roi_align_backward"], args, grad).passed


def test_any_order_among_equal_scores_is_no_alarm(extension):
    boxes = torch.tensor([[0, 0, 4, 4.0], [0, 0, 4, 5], [9, 9, 11, 11]])
    args, spec = (boxes, torch.tensor([1, 1, 2.0]), 0.5, 0), mmcv_specs()["mmcv.nms"]
    for keep in ([2, 0], [2, 1], [1, 2], [2, 0, 1], [2], [2, 7]):
        right = keep in ([2, 0], [2, 1])
        assert check(spec, args, torch.tensor(keep)).passed == right
        (whole,) = pair_with_reference(spec, args, torch.tensor(keep), seed=None)
        assert measure(whole).passed == right


def test_any_order_among_equal_scores_is_no_alarm_in_soft_nms(extension):
    boxes, spec = torch.tensor([[0, 0, 4, 4.0], [0, 0, 4, 5]]), mmcv_specs()["mmcv.soft_nms"]
    outputs = torch.tensor([1, 0]), torch.tensor([1, 0.2])
    for second, passed in ((1, True), (0.999, False)):
        args = (boxes, torch.tensor([1.0, second]), 0.3, 0.5, 1e-3, "linear", 0, None)
        assert check(spec, args, outputs).passed == passed


def test_a_right_angle_that_mmcv_rounds_to_a_whole_step_is_no_alarm(extension):
    x, rois = leaf(1, 4, 6, 6), torch.tensor([[0, 3, 3, 2, 2, -torch.pi / 2]])
    spec, settings = mmcv_specs()["mmcv.riroi_align_rotated"], ([1, 1], 1.0, 1, 4, True)
    whole_step = x.detach()[:, :, 3:4, 3:4].roll(-1, 1)
    assert check(spec, (x, rois, *settings), whole_step).passed
    assert not check(spec, (x, rois, *settings), whole_step.roll(-1, 1)).passed


def test_that_mmcv_ignores_labels_is_no_alarm(extension):
    own = extension.nms_rotated
    extension.nms_rotated = lambda dets, *args: own(dets[:, :5], *args[:-1], False)
    boxes = torch.tensor([[0, 0, 4, 4, 0.0], [0, 0, 4, 5, 0]])
    with watched() as calls:
        _, keep = theirs.nms_rotated(boxes, torch.tensor([2, 1.0]), 0.5, torch.arange(2))
    assert keep.tolist() == [0]
    assert passes(*calls)


def test_the_hooks_time_by_layer_and_catch_a_wrong_gradient_which_replays(extension, tmp_path):
    own = extension.roi_align_backward

    def wrong(*tensors, **settings):
        own(*tensors, **settings)
        tensors[-1].mul_(1.001)

    extension.roi_align_backward = wrong
    hooks = [
        {"type": "mmext.OpProfilerHook"},
        {"type": "mmext.OpAccuracyHook", "thresholds": {"mmcv.roi_align": 2e-4}},
    ]
    runner = make_runner(tmp_path, hooks, epochs=1, model=Pooled())
    runner.train()
    timed = read_records(runner.log_dir, "op_profile", phase="train")
    assert {(r["op"], r["direction"], r["layer"]) for r in timed if "mmcv" in r["op"]} == {
        ("mmcv.nms_match", "forward", ""),
        ("mmcv.roi_align", "forward", "pool"),
        ("mmcv.roi_align", "backward", "pool"),
    }
    events = read_records(runner.log_dir, "events")
    assert [(e["kind"], e["op"], e["direction"], e["layer"]) for e in events] == [
        ("op_mismatch", "mmcv.roi_align", "backward", "pool")
    ]
    assert extension.roi_align_backward is wrong
    (saved,) = Path(runner.log_dir, "failed_calls").iterdir()
    assert not replay(saved).passed
    extension.roi_align_backward = own
    assert replay(saved).passed


def test_a_run_falls_back_from_a_wrong_kernel_to_its_reference(extension, tmp_path):
    own = extension.roi_align_forward

    def wrong(*tensors, **settings):
        own(*tensors, **settings)
        tensors[2].add_(1)

    extension.roi_align_forward = wrong
    model, errors = Pooled(), []

    def note(layer, inputs, output):
        with observers.unobserved():
            errors.append((output - ops.roi_align(*inputs, 2, 0.5)).abs().max().item())

    model.pool.register_forward_hook(note)
    hooks = [{"type": "mmext.OpAccuracyHook", "on_failure": "fallback"}]
    make_runner(tmp_path, hooks, epochs=1, model=model).train()
    assert errors == pytest.approx([0] * 6, abs=1e-5)

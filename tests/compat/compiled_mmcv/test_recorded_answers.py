"""mmext beside the recorded answers of a compiled MMCV."""

import pytest
import torch

from mmext.compat import accelerate, undo_accelerate
from mmext.compat.mmcv_watch import watch_mmcv
from mmext.ops.runtime import observers
from mmext.ops.runtime.accuracy import check
from tests.compat import mmcv_answers
from tests.compat.mmcv_calls import CALLS, run, watched

ANSWERS = mmcv_answers.load()
WITH_GRADIENTS = [case for case, (_, _, *backward) in ANSWERS.items() if backward]
NO_CPU_KERNEL = {
    *("chamfer_distance", "convex_giou", "convex_iou", "min_area_polygons", "points_in_polygons"),
    *("ms_deform_attn", "riroi_align_rotated", "roi_pool", "sigmoid_focal_loss"),
}


def assert_mmcvs(results, case):
    torch.testing.assert_close(results, ANSWERS[case][0], rtol=1e-4, atol=1e-4)


def test_every_case_that_mmcv_can_run_on_a_cpu_is_recorded():
    assert CALLS.keys() - ANSWERS.keys() == NO_CPU_KERNEL


@pytest.mark.parametrize("case", ANSWERS)
def test_mmexts_kernels_give_mmcvs_results_and_gradients(extension, case):
    with accelerate():
        assert_mmcvs(run(case), case)


@pytest.mark.parametrize("case", WITH_GRADIENTS)
def test_acceleration_may_begin_or_end_between_the_two_passes(extension, case):
    for between in (accelerate, undo_accelerate):
        assert_mmcvs(run(case, between), case)


@pytest.mark.parametrize("case", WITH_GRADIENTS)
def test_mmexts_backward_pass_reads_what_mmcvs_forward_pass_saved(extension, case, monkeypatch):
    unread, call = [tuple(ANSWERS[case][1])], observers.call
    monkeypatch.setattr(observers, "call", lambda *args: unread.pop() if unread else call(*args))
    with watch_mmcv():
        assert_mmcvs(run(case, between=accelerate), case)
    assert not unread


@pytest.mark.parametrize("case", ANSWERS)
def test_mmcvs_outputs_pass_the_hooks_checks(extension, case):
    with watched() as calls:
        run(case)
    for call, outputs in zip(calls, ANSWERS[case][1:], strict=True):
        assert check(call.spec, call.args, outputs).passed

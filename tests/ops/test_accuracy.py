import math
import random

import pytest
import torch

from mmext import ops
from mmext.ops.runtime.accuracy import check, measure
from mmext.ops.runtime.observers import observing
from mmext.ops.spec import Pair


def measured(actual, expected, rule="relative", dtype=torch.float32):
    return measure(Pair(torch.tensor(actual, dtype=dtype), torch.tensor(expected), rule))


def test_the_four_measures():
    result = measured([4.0, -4, 0.5, -1], [3.0, -4, 0, 0])
    assert result[:5] == pytest.approx((2.5 / 7, 1.5 / 5, 1, 1 / 3, 2 / 3))
    assert not result.passed


@pytest.mark.parametrize(
    ("dtype", "within", "beyond"),
    [(torch.float32, 9e-6, 2e-5), (torch.float16, 2e-3, 4e-3), (torch.bfloat16, 8e-3, 2e-2)],
)
def test_thresholds_follow_the_type(dtype, within, beyond):
    assert measured([1 + within], [1.0], dtype=dtype).passed
    assert not measured([1 + beyond], [1.0], dtype=dtype).passed


def test_a_result_is_held_to_its_coarsest_input():
    pair = Pair(torch.tensor([1.005]), torch.tensor([1.0]))
    assert measure(pair, inputs=(torch.ones(1).bfloat16(),)).passed
    assert not measure(pair, inputs=(torch.ones(1).half(),)).passed


def test_rules():
    assert not measured([1 + 2e-7], [1.0], "exact").passed
    assert measured([2e-6], [1e-6], "absolute").passed
    assert not measured([1.0] * 99 + [1 + 2e-5], [1.0] * 100, "absolute").passed


def test_a_value_that_is_not_finite_matches_only_its_like():
    special = [math.nan, math.inf, -math.inf, 1.0]
    for i, a in enumerate(special):
        for j, b in enumerate(special):
            assert measured([a, 2.0], [b, 2.0]).passed == (i == j)


def test_an_all_zero_reference_and_another_shape():
    assert measured([0.0], [0.0]).passed
    assert measured([0.5], [0.0])[:3] == (0.5, 0.5, 0.5)
    assert not measured([1.0, 1.0], [1.0]).passed


def large_calls():
    x, offset = torch.randn(2, 32, 40, 41, requires_grad=True), torch.randn(2, 18, 40, 41)
    filters = torch.randn(64, 32, 1, 3, 3, requires_grad=True)
    boxes, scores = torch.rand(900, 5) * 50, torch.rand(900)
    calls = []
    with observing(calls.append):
        weight = ops.active_rotated_filter(filters, ops.rotation_indices(1, 8))[::8]
        ops.deform_conv2d(x, offset, weight, padding=1).square().sum().backward()
        shapes = [(3, 24, 20, 21), (3, 54, 20, 21), (3, 27, 20, 21), (6, 12, 3, 3), (6,)]
        leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
        ops.modulated_deform_conv2d(*leaves, 1, 1, 1, 2, 3).square().sum().backward()
        rois = torch.cat([torch.arange(30.0)[:, None] % 2, boxes[:30]], 1)
        corners = torch.cat([rois[:, :3] / 2, 10 + rois[:, 3:5]], 1)
        for pooled in (
            ops.roi_pool(x, corners, 3),
            ops.roi_align(x, corners, 3, pool_mode="max"),
            ops.roi_align_rotated(x, rois, 3, 0.5),
        ):
            pooled.square().sum().backward()
        ops.box_iou_rotated(boxes, boxes)
        ops.nms_rotated(boxes, scores, 0.3, torch.arange(900) % 2)
        ops.prior_box((70, 90), (700, 950), [20], [30])
    return calls


def test_large_calls_are_cut_to_a_sample_of_their_real_outputs():
    calls = large_calls()
    state = torch.get_rng_state(), random.getstate()
    assert len(calls) == 15
    for call in calls:
        args, _ = call.spec.shrink(call.args, call.outputs, random.Random(0))
        assert call.spec.cost(*args).bytes < call.spec.cost(*call.args).bytes
        assert all(check(call.spec, call.args, call.outputs, seed=n).passed for n in range(4))
        for index, output in enumerate(call.outputs):
            spoilt = list(call.outputs)
            spoilt[index] = output.detach() * 1.001 if output.is_floating_point() else output[1:]
            passes = all(check(call.spec, call.args, spoilt, seed=n).passed for n in range(8))
            assert passes == (output.numel() == 0), (call.spec.name, index)
    assert torch.equal(torch.get_rng_state(), state[0])
    assert random.getstate() == state[1]

import math

import pytest
import torch

from mmext.ops import rotated_feature_align
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import observing

pytestmark = pytest.mark.usefixtures("device")


def both_passes(features, *rest):
    features = features.detach().requires_grad_()
    output = rotated_feature_align(features, *rest)
    return output, *torch.autograd.grad(output, features, features.detach())


def added(box, points):
    """What a box adds to its cell, on a 6 x 7 map whose value is 10 * y + x."""
    features = (10 * torch.arange(6.0)[:, None] + torch.arange(7.0))[None, None]
    output = rotated_feature_align(features, torch.tensor(box).expand(42, 5), 0.5, points)
    return (output - features)[0, 0, 2, 3].item()


def test_the_first_field_of_a_box_is_y():
    assert added([3.0, 8, 0, 0, 0], 1) == 19


def test_corners_turn_clockwise_and_one_off_the_map_is_zero():
    # Its centre is at (x, y) = (1, 3), and its ends 2.5 cells away, at (3, 4.5) and (-1, 1.5).
    assert added([6, 2, 9.999, 0, math.atan2(3, 4)], 5) == pytest.approx(31 + 2 * (48 + 15), 1e-3)
    assert added([6, 2, 10.001, 0, math.atan2(3, 4)], 5) == pytest.approx(31 + 2 * 48, 1e-3)


@pytest.mark.parametrize("value", [math.nan, math.inf, -3e38])
def test_a_broken_position_adds_nothing(value):
    assert added([value, 2, 1, 1, 0], 5) == 0
    assert added([6, 2, value, 1, 0.3], 5) == added([6, 2, value, 1, value], 1) == 31


def test_layouts_and_shapes_of_boxes_agree():
    features, boxes = torch.randn(2, 8, 3, 4), torch.rand(2, 3, 4, 5) * 30
    expected = both_passes(features, boxes, 0.125, 5)
    last = features.contiguous(memory_format=torch.channels_last)
    for flat in (boxes.flatten(1, 2), boxes.flatten(0, 2)):
        results = both_passes(last, flat, 0.125, 5)
        torch.testing.assert_close(results, expected)
        assert all(r.is_contiguous(memory_format=torch.channels_last) for r in results)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_large_call_is_checked_and_repeats_on_several_threads(layout, with_threads):
    features = torch.randn(2, 37, 35, 21).contiguous(memory_format=layout)
    arguments, calls = (features, torch.rand(2, 35, 21, 5) * 30, 1.0, 5), []
    with observing(calls.append):
        first = with_threads(1, lambda: both_passes(*arguments))
    assert all(map(torch.equal, first, with_threads(3, lambda: both_passes(*arguments))))
    assert [check(call.spec, call.args, call.outputs).passed for call in calls] == [True, True]


def test_bad_settings_are_named():
    features, boxes = torch.ones(1, 1, 2, 3), torch.ones(6, 5)
    with pytest.raises(ValueError, match="points must be 1 or 5, got 4"):
        rotated_feature_align(features, boxes, points=4)
    with pytest.raises(ValueError, match="spatial_scale must be positive"):
        rotated_feature_align(features, boxes, 0.0)
    with pytest.raises(ValueError, match=r"best_rbboxes must be .*got \[1, 3, 2, 5\]"):
        rotated_feature_align(features, boxes.view(1, 3, 2, 5))

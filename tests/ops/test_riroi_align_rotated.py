import math

import pytest
import torch

from mmext.ops import RiRoIAlignRotated, riroi_align_rotated, roi_align_rotated
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import observing

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("clockwise", [False, True])
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (0, [1, 2, 4, 8]),
        (0.25, [1.25, 2.5, 5, 6.25]),
        (1.25, [6.25, 1.25, 2.5, 5]),
        (-0.5, [3, 6, 4.5, 1.5]),
        (-8.5, [3, 6, 4.5, 1.5]),
    ],
)
def test_orientations_turn_as_in_mmcv(steps, expected, clockwise):
    features = torch.tensor([1.0, 2, 4, 8, 10, 20, 40, 80]).view(1, 8, 1, 1).expand(1, 8, 5, 5)
    rois = torch.tensor([[0, 2, 2, 2, 2, steps * math.pi / 2]])
    output = RiRoIAlignRotated(1, 1, 2, 4, clockwise)(features, rois)
    assert output.flatten().tolist() == pytest.approx(expected + [10 * v for v in expected], 1e-5)


def test_one_orientation_is_rotated_roi_align():
    features, rois = torch.randn(1, 3, 8, 8), torch.tensor([[0, 7, 6, 9, 0.5, 0.7]])
    torch.testing.assert_close(
        riroi_align_rotated(features, rois, (2, 3), 0.5, 0, 1, True),
        roi_align_rotated(features, rois, (2, 3), 0.5, 0, False, True),
    )


@pytest.mark.parametrize("angle", [math.nan, math.inf])
def test_a_broken_angle_gives_zeros_and_no_gradient(angle):
    features = torch.ones(1, 8, 4, 4, requires_grad=True)
    output = riroi_align_rotated(features, torch.tensor([[0, 2, 2, 2, 2, angle]]), 2, 1.0)
    assert not output.any()
    assert not torch.autograd.grad(output.sum(), features)[0].any()


def test_a_large_call_is_checked_and_repeats_on_several_threads(with_threads):
    features = torch.randn(2, 96, 6, 7, requires_grad=True)
    rois, calls = torch.cat([torch.arange(14)[:, None] % 2, torch.rand(14, 5) * 7], 1), []

    def both_passes():
        output = riroi_align_rotated(features, rois, 7, 1.0, 2, 6)
        return output, *torch.autograd.grad(output, features, output.detach())

    with observing(calls.append):
        first = with_threads(1, both_passes)
    assert all(map(torch.equal, first, with_threads(3, both_passes)))
    assert [check(call.spec, call.args, call.outputs).passed for call in calls] == [True, True]


@pytest.mark.parametrize("orientations", [0, 4])
def test_orientations_must_divide_the_channels(orientations):
    with pytest.raises(ValueError, match="num_orientations must be a divisor of the 6 channels"):
        riroi_align_rotated(torch.ones(1, 6, 2, 2), torch.zeros(1, 6), 2, 1.0, 2, orientations)

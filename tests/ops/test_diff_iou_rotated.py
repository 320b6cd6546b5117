import math

import pytest
import torch

from mmext import ops
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import observing
from mmext.ops.specs.samples import Draw

pytestmark = pytest.mark.usefixtures("device")


def boxes(*values, dtype=torch.float64):
    return torch.tensor([values], dtype=dtype)


def overlapping(device, count=100, dtype=torch.float32):
    draw = Draw(dtype, device)
    first, second = (draw.rotated_boxes(count)[None] for _ in "12")
    second[..., :2] = first[..., :2] + draw.uniform(-15, 15, 1, count, 2)
    return first, second


def value_and_gradient(first, second):
    """The IoU, and its gradient by the ten fields."""
    leaves = [each.clone().requires_grad_() for each in (first, second)]
    iou = ops.diff_iou_rotated_2d(*leaves)
    return iou.detach(), torch.cat(torch.autograd.grad(iou.sum(), leaves), -1)


def central_differences(first, second):
    fields = torch.cat([first, second], -1)
    steps = 1e-7 * torch.eye(10, dtype=torch.float64)[:, None]
    ahead, behind = (ops.diff_iou_rotated_2d(*(fields + s).split(5, -1)) for s in (steps, -steps))
    return ((ahead - behind) / 2e-7).T[None]


def test_its_value_is_that_of_box_iou_rotated(device):
    first, second = overlapping(device)
    expected = ops.box_iou_rotated(first[0], second[0], aligned=True)
    assert (ops.diff_iou_rotated_2d(first, second)[0] - expected).abs().max() < 1e-5


def test_identical_boxes_give_one_and_are_at_rest(device):
    first, _ = overlapping(device, dtype=torch.float64)
    turned = first[..., [0, 1, 3, 2, 4]] + boxes([0, 0, 0, 0, math.pi / 2])
    for second in (first, turned, first + boxes([0, 0, 0, 0, math.pi])):
        iou, gradient = value_and_gradient(first, second)
        assert (iou - 1).abs().max() < 1e-12
        assert gradient.abs().max() < 1e-12


@pytest.mark.parametrize("angle", [0, math.pi / 2, math.pi, -math.pi / 2])
def test_upright_boxes_have_the_mean_of_both_one_sided_gradients(angle):
    size = [4, 2] if angle in (0, math.pi) else [2, 4]
    second = boxes([1, 0.5, 3, 2, 0], [1, 0, 4, 2, 0], [0, 0.5, 2, 1, 0], [0, 0, 6, 2, 0])
    first = boxes([0, 0, *size, angle]).expand_as(second)
    iou, gradient = value_and_gradient(first, second)
    assert iou[0].tolist() == pytest.approx([15 / 41, 3 / 5, 1 / 4, 2 / 3])
    torch.testing.assert_close(gradient, central_differences(first, second), rtol=0, atol=1e-6)


@pytest.mark.parametrize("scale", [2.0**-70, 2.0**70])
def test_the_unit_of_length_does_not_matter(device, scale):
    first, second = overlapping(device)
    units = torch.tensor([scale] * 4 + [1])
    iou, gradient = value_and_gradient(first * units, second * units)
    torch.testing.assert_close((iou, gradient * units.repeat(2)), value_and_gradient(first, second))


def test_needles():
    first, second = boxes([9, 9, 1000, 1e-3, 0.7]), boxes([9, 9, 500, 2e-3, 0.7])
    iou, gradient = value_and_gradient(first.float(), second.float())
    assert iou.item() == pytest.approx(1 / 3)
    expected = [0, 0, -2e-3 / 9, 2e3 / 9, 0, 0, 0, 4e-3 / 9, -1e3 / 9, 0]
    assert gradient[0, 0].tolist() == pytest.approx(expected, rel=1e-5, abs=1e-6)


def test_boxes_apart_or_without_an_area_give_zero_and_broken_ones_nan():
    others = boxes([9, 0, 2, 2, 0], [2, 0, 2, 2, 0], [0, 0, 0, 2, 0], [0, 0, -2, -2, 0])
    broken = torch.ones(5, 5, dtype=torch.float64).fill_diagonal_(math.inf)
    second = torch.cat([others, broken[None], broken[None] * 0], 1)
    first = boxes([0, 0, 2, 2, 0]).expand_as(second)
    for pair in ((first, second), (second, first)):
        for result in value_and_gradient(*pair):
            assert not result[0, :4].any()
            assert result[0, 4:].isnan().all()


def test_half_predictions_beside_float_targets_under_autocast(device, with_threads):
    first, second = overlapping(device, 600)
    first, checks = first.bfloat16().requires_grad_(), []

    def observer(call):
        checks.append((call.spec.direction, check(call.spec, call.args, call.outputs).passed))

    with torch.autocast(device.type, dtype=torch.bfloat16), observing(observer):
        iou = with_threads(3, lambda: ops.diff_iou_rotated_2d(first, second))
        # A loss scaler's overflow must reach the gradient.
        iou.backward(torch.ones_like(iou).index_fill(1, torch.tensor(0), math.inf))
    assert torch.equal(iou, with_threads(1, lambda: ops.diff_iou_rotated_2d(first.float(), second)))
    assert not first.grad[0, 0].isfinite().any()
    assert checks == [("forward", True), ("backward", True)]

import itertools
import math

import pytest
import torch
from torch.distributions import MultivariateNormal, kl_divergence

from mmext.ops import gaussian_box_loss
from mmext.ops.kernels.gaussian_box_loss import DISTANCES
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import observing
from mmext.ops.specs.samples import Draw

pytestmark = pytest.mark.usefixtures("device")


def pairs(count, dtype=torch.float64):
    draw = Draw(dtype, torch.empty(0).device)
    pred, target = draw.rotated_boxes(count), draw.rotated_boxes(count)
    pred[:, :2] = target[:, :2] + draw.uniform(-9, 9, count, 2)
    return pred, target


def both_passes(pred, target, *args, grad=None, **options):
    """The loss and both gradients, each held to its reference."""
    leaves, calls = [boxes.clone().requires_grad_() for boxes in (pred, target)], []
    with observing(calls.append):
        loss = gaussian_box_loss(*leaves, *args, **options)
        grads = torch.autograd.grad(loss, leaves, torch.ones_like(loss) if grad is None else grad)
    assert len(calls) == 2
    for call in calls:
        result = check(call.spec, call.args, call.outputs)
        assert result.passed, (call.spec.direction, result)
    return loss.detach(), *grads


def normal(boxes, share):
    cos, sin = boxes[:, 4].cos(), boxes[:, 4].sin()
    turn = torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2)
    return MultivariateNormal(
        boxes[:, :2], turn @ (boxes[:, 2:4] ** 2 * share).diag_embed() @ turn.mT
    )


def test_the_divergence_is_torchs():
    pred, target = pairs(20)
    expected = kl_divergence(normal(target, 1 / 4), normal(pred, 1 / 4))
    torch.testing.assert_close(both_passes(pred, target, None, "kld", sqrt=False)[0], expected)


def test_probiou_is_the_integral_that_defines_it():
    pred, target = pairs(4)
    steps = torch.arange(-100.0, 100, dtype=torch.float64)
    grid = torch.cartesian_prod(steps, steps)[:, None] + target[:, :2]
    logs = sum(normal(boxes, 1 / 12).log_prob(grid) for boxes in (pred, target))
    shared = (logs / 2).exp().sum(0)
    torch.testing.assert_close(both_passes(pred, target)[0], (1 - shared).sqrt())
    torch.testing.assert_close(both_passes(pred, target, None, "bhattacharyya")[0], -shared.log())


@pytest.mark.parametrize("distance", DISTANCES)
def test_every_way_to_write_a_box_gives_one_loss(distance):
    pred, target = pairs(12)
    expected = gaussian_box_loss(pred, target, None, distance, angle_weight=1)
    for quarters in (1, -2, 7, 600_001, 5_000_000):
        same = target[:, [0, 1, 3, 2, 4]] if quarters % 2 else target.clone()
        same[:, 4] += quarters * math.pi / 2
        loss = both_passes(pred, same, None, distance, angle_weight=1)[0]
        torch.testing.assert_close(loss, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("distance", DISTANCES)
def test_thin_square_and_degenerate_boxes_give_finite_and_right_gradients(distance):
    sides = [
        (9, 9),
        (9, 9.00001),
        (1000, 1e-3),
        (1e-3, 1000),
        (1e-6, 1e-6),
        (9, 0),
        (0, 0),
        (-3, 4),
    ]
    boxes = [(5, 5, *side, 0.7) for side in [*sides, (1e20, 1e20)]] + [(3e4, 0, 1000, 1e-3, 0.7001)]
    pred, target = torch.tensor(list(itertools.product(boxes, boxes))).unbind(1)
    for fun in ("none", "log1p"):
        results = both_passes(pred, target, None, distance, fun, angle_weight=0.3)
        assert all(result.isfinite().all() for result in results)
        assert results[0].min() > -1e-14


def test_a_thin_box_is_exact_in_float32():
    """Moved across by its width, its Bhattacharyya distance is 1.5."""
    across = torch.tensor([-math.sin(0.75), math.cos(0.75), 0, 0, 0]) * 1e-3
    box = torch.tensor([[0, 0, 1000, 1e-3, 0.75]])
    assert gaussian_box_loss(box, box + across, None, "bhattacharyya").item() == pytest.approx(1.5)


@pytest.mark.parametrize("distance", DISTANCES)
def test_a_box_that_equals_its_target_stays(distance):
    boxes = pairs(9, torch.float32)[0]
    loss, *grads = both_passes(boxes, boxes, None, distance)
    assert loss.max() < 1e-3
    assert max(grad.abs().max() for grad in grads) < 1e-6


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_broken_box_shows_unless_it_is_masked(value):
    both = torch.cat(pairs(21, torch.float32), 1)
    both[range(20), [*range(10)] * 2] = value
    weight = torch.tensor([0.0] * 10 + [0.5] * 11)
    grad = torch.tensor([math.inf] * 10 + [1.0] * 11)
    for result in both_passes(*both.split(5, 1), weight, grad=grad):
        assert not result[:10].any()
        assert result[10:20].isnan().all()
        assert result[20].isfinite().all()


def test_a_constant_target_gets_no_gradient_made():
    (pred, target), weight, calls = pairs(2000), torch.rand(2000).round(), []
    with observing(calls.append):
        gaussian_box_loss(pred.requires_grad_(), target, weight).sum().backward()
    backward = calls[1]
    assert backward.outputs[1].numel() == 0
    assert check(backward.spec, backward.args, backward.outputs).passed
    assert torch.equal(pred.grad, both_passes(pred.detach(), target, weight)[1])


def test_an_overflowed_gradient_passes_through():
    grads = both_passes(*pairs(3, torch.float32), grad=torch.tensor([1, math.inf, 1]))[1]
    assert grads.isfinite().all(1).tolist() == [True, False, True]


def test_the_angle_term_fades_out_for_long_targets():
    target = torch.tensor([[0, 0, 10 * ratio, 10, 0.2] for ratio in (1, 1.2, 1.9, 2, 7)])
    pred = target + torch.tensor([0, 0, 0, 0, math.pi / 4])
    added = gaussian_box_loss(pred, target, angle_weight=2) - gaussian_box_loss(pred, target)
    assert added[0].item() == pytest.approx(2)
    assert added[0] > added[1] > added[2] > 0
    assert not added[3:].any()


def test_several_threads_give_the_same_bits(with_threads):
    pred, target = pairs(20_000, torch.float32)
    weight = torch.rand(20_000).round()
    results = [with_threads(n, lambda: both_passes(pred, target, weight)) for n in (1, 3)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_autocast_lowers_nothing(device):
    pred, target = pairs(9, torch.float32)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        loss = gaussian_box_loss(pred, target)
    assert torch.equal(loss, gaussian_box_loss(pred, target))


@pytest.mark.parametrize(
    "wrong", [{"distance": "iou"}, {"fun": "exp"}, {"tau": -1}, {"alpha": 0}, {"angle_weight": -1}]
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(ValueError, match=f"gaussian_box_loss: {next(iter(wrong))} must be"):
        gaussian_box_loss(*pairs(2), **wrong)

import math
import os

import pytest
import torch
from torch.nn import functional

from mmext.ops import sigmoid_focal_loss, softmax_focal_loss
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import observing

pytestmark = pytest.mark.usefixtures("device")
over_losses = pytest.mark.parametrize("loss", [sigmoid_focal_loss, softmax_focal_loss])


def both_passes(loss, logits, *rest, **options):
    logits = logits.detach().requires_grad_()
    output = loss(logits, *rest, **options)
    return output, *torch.autograd.grad(output.sum(), logits)


def sigmoid_by_the_paper(logits, target, gamma, alpha, weight):
    own = functional.one_hot(target, logits.shape[1] + 1)[:, :-1].bool()
    p = logits.sigmoid().where(own, 1 - logits.sigmoid())
    row_weight = functional.pad(weight, (0, 1), value=1)[target, None]
    return (
        -(1 - alpha + own * (2 * alpha - 1)) * (1 - p) ** gamma * p.log() * row_weight
    ).sum() / 8


def softmax_by_the_paper(logits, target, gamma, alpha, weight):
    p = logits.softmax(1).gather(1, target[:, None])[:, 0]
    return (-alpha * (1 - p) ** gamma * p.log() * weight[target]).mean()


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
@pytest.mark.parametrize(
    ("loss", "definition", "labels"),
    [(sigmoid_focal_loss, sigmoid_by_the_paper, 6), (softmax_focal_loss, softmax_by_the_paper, 5)],
)
def test_the_definition(loss, definition, labels, gamma):
    logits, weight = torch.randn(8, 5).double() * 3, torch.rand(5).double()
    arguments = (logits, torch.arange(8) % labels, gamma, 0.25, weight)
    torch.testing.assert_close(
        both_passes(loss, *arguments), both_passes(definition, *arguments), rtol=1e-9, atol=1e-14
    )


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
def test_each_element_is_precise_however_sure_the_answer(dtype, error):
    logits = torch.linspace(-26, 60, 500, dtype=dtype)[:, None]
    output, _ = both_passes(sigmoid_focal_loss, logits, torch.ones(500).long(), 2, 0, None, "none")
    exact = logits.double().sigmoid() ** 2 * logits.double().exp().log1p()
    torch.testing.assert_close(output.double(), exact, rtol=error, atol=0)


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
@pytest.mark.parametrize("size", [200.0, 3e38, math.inf])
def test_extreme_logits(size, gamma):
    logits, settings = torch.tensor([[size, -size]] * 2), (gamma, 0.25, None, "none")
    output, grad = both_passes(sigmoid_focal_loss, logits, torch.tensor([0, 1]), *settings)
    torch.testing.assert_close(output, torch.tensor([[0, 0], [0.75 * size, 0.25 * size]]))
    assert grad.tolist() == [[0, 0], [0.75, -0.25]]

    logits = torch.tensor([[0, -size]] * 2)
    output, grad = both_passes(softmax_focal_loss, logits, torch.tensor([0, 1]), *settings)
    torch.testing.assert_close(output, torch.tensor([0, 0.25 * size]))
    assert grad.tolist() == [[0, 0], [0.25, -0.25]]


@over_losses
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_the_check_accepts_what_broken_logits_give(loss, value):
    logits, calls = torch.randn(40, 3).masked_fill(torch.rand(40, 3) < 0.3, value), []
    with observing(calls.append):
        output, _ = both_passes(loss, logits, torch.arange(40) % 4 - 1, 1.5)
    assert not output.isfinite()
    assert [check(call.spec, call.args, call.outputs).passed for call in calls] == [True, True]


@over_losses
def test_half_precision_logits_give_a_float32_loss_that_does_not_overflow(loss, device):
    logits = torch.tensor([[-60_000.0, 0]] * 8).half()
    with torch.autocast(device.type):
        output, grad = both_passes(loss, logits, torch.zeros(8).long(), reduction="sum")
    assert (output.dtype, grad.dtype) == (torch.float32, torch.float16)
    assert output.item() == pytest.approx(120_000, 1e-4)


@over_losses
def test_the_mean_of_no_rows_is_zero(loss):
    output, grad = both_passes(loss, torch.ones(0, 3), torch.ones(0).long())
    assert (output.item(), grad.shape) == (0, (0, 3))


@pytest.mark.parametrize(("loss", "label"), [(sigmoid_focal_loss, 4), (softmax_focal_loss, 3)])
def test_a_label_that_is_too_large(loss, label, device):
    arguments = (loss, torch.ones(2, 3), torch.tensor([0, label]), 2, 0.25, torch.ones(3), "none")
    if device.type == "cuda" or os.environ.get("MMEXT_TEST_CUDA_ON_HOST"):
        for result in both_passes(*arguments):
            assert result[0].isfinite().all()
            assert result[1].isnan().all()
    else:
        with pytest.raises(ValueError, match=f"number of classes, 3, got {label} in row 1"):
            both_passes(*arguments)


@over_losses
def test_a_large_call_is_checked_and_repeats_on_several_threads(loss, with_threads):
    arguments = (loss, torch.randn(3500, 15), torch.randint(15, (3500,)), 2, 0.25, None, "none")
    calls = []
    with observing(calls.append):
        first = with_threads(1, lambda: both_passes(*arguments))
    assert all(map(torch.equal, first, with_threads(3, lambda: both_passes(*arguments))))
    assert [check(call.spec, call.args, call.outputs).passed for call in calls] == [True, True]


@over_losses
@pytest.mark.parametrize("setting", [{"gamma": -1}, {"alpha": math.nan}, {"reduction": "max"}])
def test_bad_settings_are_named(loss, setting):
    with pytest.raises(ValueError, match=f"{loss.__name__}: {next(iter(setting))} must be"):
        loss(torch.ones(1, 2), torch.zeros(1).long(), **setting)

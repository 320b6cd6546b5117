"""The specs of torch's operators, on the calls that real layers make."""

import random

import pytest
import torch
from torch import nn

from mmext.hooks.op_accuracy.torch_calls import TorchCalls
from mmext.models.layers.cpu import specs
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import as_tuple
from mmext.ops.specs import rounding

MAP, TOKENS = (2, 16, 37, 41), (3, 70, 64)


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def stored_statistics():
    norm = nn.BatchNorm2d(16).eval()
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


LAYERS = {
    "3x3": (lambda: nn.Conv2d(16, 12, 3, padding=1), MAP),
    "strided": (lambda: nn.Conv2d(16, 12, (7, 2), (2, 3), (3, 0), bias=False), MAP),
    "1x1": (lambda: nn.Conv2d(16, 32, 1, 2), MAP),
    "dilated groups": (lambda: nn.Conv2d(16, 8, 3, 1, 5, 3, groups=2), MAP),
    "depthwise": (lambda: nn.Conv2d(16, 16, 5, padding=2, groups=16), MAP),
    "transposed": (lambda: nn.ConvTranspose2d(16, 6, 3, 2, 1, 1, groups=2), MAP),
    "1-d": (lambda: nn.Conv1d(70, 12, 3), TOKENS),
    "3-d": (lambda: nn.Conv3d(2, 4, 3, padding=1), (1, 2, 9, 20, 21)),
    "small": (lambda: nn.Conv2d(2, 3, 3), (1, 2, 5, 5)),
    "batch norm": (lambda: nn.BatchNorm2d(16), MAP),
    "bare batch norm": (lambda: nn.BatchNorm1d(64, affine=False), (200, 64)),
    "stored statistics": (stored_statistics, MAP),
    "instance norm": (lambda: nn.InstanceNorm2d(16), MAP),
    "group norm": (lambda: nn.GroupNorm(4, 16), MAP),
    "layer norm": (lambda: nn.LayerNorm(64), TOKENS),
    "wide layer norm": (lambda: nn.LayerNorm([70, 64], bias=False), TOKENS),
    "linear": (lambda: nn.Linear(64, 40), TOKENS),
    "bmm": (lambda: Call(lambda x: x @ x.mT), TOKENS),
    "baddbmm": (lambda: Call(lambda x: x[0, :, :1].baddbmm(x, x.mT, beta=2, alpha=-0.5)), TOKENS),
    "masked softmax": (lambda: Call(lambda x: x.masked_fill(x > 1, -torch.inf).softmax(1)), MAP),
    "log softmax": (lambda: nn.LogSoftmax(-1), TOKENS),
}


def calls_of(layer, x, *, half=False, grad=torch.randn_like):
    calls = []
    with TorchCalls(layer, lambda call, site: calls.append(call)):
        with torch.autocast("cpu", enabled=half):
            y = layer(x.requires_grad_())
        y.backward(grad(y))
    assert {call.spec.direction for call in calls} == {"forward", "backward"}
    return calls


def made(name):
    torch.manual_seed(0)
    build, shape = LAYERS[name]
    layer = build()
    for weight in layer.parameters():
        weight.data += torch.randn_like(weight) / 10
    return layer, torch.randn(shape)


@pytest.mark.parametrize("half", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_sound_call_passes_and_a_wrong_one_fails(name, half):
    layer, x = made(name)
    if half and name == "layer norm":  # Over many rows torch's own sums are 30% off.
        x = x[:, :4]
    for call in calls_of(layer, x.bfloat16() if half else x, half=half):
        wrong = [output * (1.3 if half else 1.001) for output in call.outputs]
        for seed in range(4):
            assert check(call.spec, call.args, call.outputs, seed=seed).passed
            assert not check(call.spec, call.args, wrong, seed=seed).passed


@pytest.mark.parametrize("name", LAYERS)
def test_a_cut_call_is_small_and_can_be_run_again(name):
    for call in calls_of(*made(name)):
        for seed in range(2):
            args, outputs = call.spec.shrink(call.args, call.outputs, random.Random(seed))
            assert sum(map(torch.numel, outputs)) <= 13_000
            with torch.no_grad():
                again = as_tuple(call.spec.kernel(*args))
            torch.testing.assert_close(again, outputs, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("build", "x", "grad"),
    [
        # The bias's true gradient is zero.
        (lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), 0, torch.randn_like),
        (lambda: nn.GroupNorm(2, 4), 300, torch.randn_like),
        (lambda: nn.BatchNorm2d(4), 0, torch.ones_like),
        (lambda: nn.Softmax(1), 0, torch.ones_like),
        (lambda: nn.Conv2d(4, 4, 3), 0, lambda y: torch.randn_like(y) * 1e-42),
    ],
    ids=["bias before a norm", "large mean", "flat norm", "flat softmax", "subnormal"],
)
def test_terms_that_cancel_are_no_failure(build, x, grad):
    torch.manual_seed(0)
    image = (torch.randn(2, 4, 64, 64) + x).contiguous(memory_format=torch.channels_last)
    for call in calls_of(build(), image, grad=grad):
        for seed in range(4):
            assert check(call.spec, call.args, call.outputs, seed=seed).passed


@pytest.mark.parametrize("half", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LayerNorm(4),
        lambda: nn.BatchNorm2d(4),
        lambda: nn.GroupNorm(2, 4),
        lambda: nn.Conv2d(4, 4, 1),
        lambda: nn.Linear(4, 4),
        lambda: nn.Sequential(nn.Conv2d(4, 16, 1), nn.BatchNorm2d(16), nn.ReLU()),
    ],
    ids=["layer norm", "batch norm", "group norm", "convolution", "linear", "block"],
)
def test_long_sums_of_equal_terms_are_no_failure(build, half):
    torch.manual_seed(0)
    image = torch.full((1, 4, 20_000, 4), 0.7)
    image[:, :, :2000].normal_()
    image = image.to(torch.bfloat16 if half else torch.float32, memory_format=torch.channels_last)
    for call in calls_of(build(), image, half=half, grad=lambda y: torch.full_like(y, 0.1)):
        for seed in range(2):
            result = check(call.spec, call.args, call.outputs, seed=seed)
            assert result.passed, (call.spec.name, call.spec.direction, result)


def test_winograds_rounding_beside_a_lone_gradient_is_no_failure():
    torch.manual_seed(0)
    grad, weight = torch.zeros(1, 8, 40, 40), torch.randn(8, 8, 3, 3)
    grad[0, :, 20, 20] = torch.randn(8)
    spec = specs.BACKWARD["winograd"]
    args = (
        grad,
        torch.randn_like(grad),
        weight,
        ([1], [1], [1], False, [0], 1),
        [True, False, False],
    )
    outputs = spec.kernel(*args)
    for seed in range(10):
        assert check(spec, args, outputs, seed=seed).passed
        assert not check(spec, args, [output * 1.001 for output in outputs], seed=seed).passed


def test_tf32_is_allowed_only_where_it_is_set(monkeypatch):
    assert rounding.float32_precision("cuda", "conv") == "tf32"  # torch's defaults.
    assert rounding.float32_precision("cuda", "matmul") not in ("tf32", "bf16")
    call = calls_of(*made("linear"))[0]
    coarse = [(t.view(torch.int32) & -(2**13)).view(t.dtype) for t in call.args[:2]]
    output = call.spec.kernel(*coarse, *call.args[2:])
    assert not check(call.spec, call.args, output).passed
    monkeypatch.setattr(rounding, "float32_precision", lambda device, product: "tf32")
    assert check(call.spec, call.args, output).passed
    assert not check(call.spec, call.args, output * 1.1).passed

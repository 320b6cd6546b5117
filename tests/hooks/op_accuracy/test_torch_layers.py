"""Faults that are planted in plain torch layers, and sound layers that look like them."""

from pathlib import Path

import pytest
import torch
from mmengine.model import BaseModel
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mmext.apis import replay
from mmext.hooks import OpAccuracyError, OpAccuracyHook
from tests.hooks.nan.test_origin import scaled_wrapper
from tests.hooks.toy import BFLOAT16, hook_of, make_runner, read_log, read_records

ATEN = torch.ops.aten
BOTH_TYPES = pytest.mark.parametrize(
    "settings", [{}, {"optim_wrapper": BFLOAT16}], ids=["float32", "bfloat16"]
)


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Plain(BaseModel):
    """It has a frozen layer, a residual that starts at zero, and a level with no positives."""

    def __init__(self, between=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Conv2d(2, 4, 1).requires_grad_(False)
        self.stem, self.between = nn.Conv2d(4, 4, 3, padding=1), Between(between)
        self.norm = nn.GroupNorm(2, 4)
        self.residual = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4))
        nn.init.zeros_(self.residual[1].weight)
        self.head = nn.ModuleList([nn.Linear(8, 3), nn.Linear(8, 3)])

    def forward(self, inputs, mode):
        x = self.norm(self.between(self.stem(self.frozen(inputs))))
        x = x + self.residual(x)
        loss = self.head[0](x).softmax(-1)[..., 0].mean() + self.head[1](x)[:0].sum()
        return {"loss": loss} if mode == "loss" else [{} for _ in inputs]


class WrongKernel(TorchDispatchMode):
    """Lies beneath the hook, as a kernel does, and is wrong for the stem's filters."""

    def __init__(self, operator, factor=1.001):
        super().__init__()
        self.operator, self.factor = operator.default, factor

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is self.operator and any(getattr(a, "shape", 0) == (4, 4, 3, 3) for a in args):
            output = result[1] if isinstance(result, tuple) else result
            output *= self.factor if output.dtype != torch.float64 else 1
        return result


def runner_for(folder, model=None, *, epochs=1, hook=(), **settings):
    hooks = [{"type": "mmext.OpAccuracyHook", "update_interval": 10, **dict(hook)}]
    settings.setdefault("default_hooks", {"logger": None, "checkpoint": None})
    return make_runner(folder, hooks, epochs=epochs, model=model or Plain(), **settings)


def alarms(runner):
    return [e for e in read_records(runner.log_dir, "events") if e["kind"] != "no_operator"]


def found(runner):
    return [(event["kind"], event["layer"]) for event in alarms(runner)]


@BOTH_TYPES
def test_a_sound_model_raises_no_alarm_and_keeps_its_weights(tmp_path, settings):
    warm_up = {"type": "ConstantLR", "factor": 1e-30, "by_epoch": False, "end": 5}
    hook = {"interval": 20, "torch_interval": 20, "on_failure": "raise"}
    runner = runner_for(tmp_path, epochs=21, hook=hook, param_scheduler=warm_up, **settings)
    runner.train()
    assert alarms(runner) == []
    checks = read_records(runner.log_dir, "op_accuracy", phase="train", iter=21)
    for op, layer in (
        ("convolution", "stem"),
        ("group_norm", "norm"),
        ("batch_norm", "residual.1"),
        ("softmax", ""),
    ):
        places = {(c["direction"], c["layer"]) for c in checks if c["op"] == f"aten.{op}"}
        assert places >= {("forward", layer), ("backward", layer)}
    assert ("aten.mm", "backward", "head.0") in {
        (c["op"], c["direction"], c["layer"]) for c in checks
    }
    assert ("bfloat16" in {check["dtype"] for check in checks}) == bool(settings)
    assert "aten.addmm" in hook_of(runner, OpAccuracyHook).table()

    off = {"torch_interval": 0, "update_interval": 0}
    alone = runner_for(tmp_path / "off", epochs=21, hook=off, param_scheduler=warm_up, **settings)
    alone.train()
    torch.testing.assert_close(runner.model.state_dict(), alone.model.state_dict(), rtol=0, atol=0)
    assert not read_records(alone.log_dir, "op_accuracy") + read_records(
        alone.log_dir, "layer_updates"
    )


@pytest.mark.parametrize(
    ("operator", "direction"),
    [(ATEN.convolution, "forward"), (ATEN.convolution_backward, "backward")],
)
def test_a_convolution_that_is_off_by_a_thousandth_is_named(tmp_path, operator, direction):
    runner = runner_for(tmp_path, hook={"on_failure": "raise"})
    with (
        WrongKernel(operator),
        pytest.raises(
            OpAccuracyError, match=rf"aten.convolution {direction} in stem .*iteration 1\)"
        ),
    ):
        runner.train()
    (event,) = alarms(runner)
    assert event["diff1"] == pytest.approx(1e-3, rel=0.01)
    result = replay(Path(runner.log_dir, event["replay"]))
    assert result.passed
    assert "FAILS" in result.account.partition("Run again")[0]


def test_torchs_operators_take_a_threshold(tmp_path):
    runner = runner_for(tmp_path, hook={"thresholds": {"aten.convolution": 1e-2}})
    with WrongKernel(ATEN.convolution):
        runner.train()
    assert alarms(runner) == []


@pytest.mark.parametrize("operator", [ATEN.convolution, ATEN.convolution_backward])
def test_fallback_trains_as_a_sound_convolution_would(tmp_path, operator):
    def weight(on_failure, factor):
        runner = runner_for(tmp_path / on_failure, hook={"on_failure": on_failure})
        with WrongKernel(operator, factor):
            runner.train()
        return runner.model.stem.weight

    sound = weight("raise", 1)
    assert torch.allclose(weight("fallback", -3), sound, atol=1e-7)
    assert not torch.allclose(weight("warn", -3), sound, atol=1e-5)


@BOTH_TYPES
@pytest.mark.parametrize(
    ("between", "layer"), [(lambda x: x + 1000 - 1000, "between"), (lambda x: x + 1000, "norm")]
)
def test_a_layer_that_loses_its_precision_is_named(tmp_path, settings, between, layer):
    runner = runner_for(tmp_path, Plain(between), hook={"on_failure": "raise"}, **settings)
    runner.train()
    assert found(runner) == [("precision_loss", layer)] * bool(settings)
    assert (f"forward in {layer} (bfloat16" in read_log(runner)) == bool(settings)


def through(change):
    """The same values, with another gradient."""
    return lambda x: x.detach() + change(x - x.detach())


@pytest.mark.parametrize(
    ("between", "kind", "words"),
    [
        (torch.detach, "layer_not_learning", "No gradient has reached stem"),
        (through(lambda x: x * 0), "layer_not_learning", "stem has been exactly zero"),
        (through(lambda x: x * 1e-20), "layer_not_learning", "stem have a gradient, and have not"),
        (through(lambda x: x * 1e-37), "gradient_underflow", "stem has been too small"),
    ],
    ids=["cut off", "zero", "stuck", "underflow"],
)
def test_a_layer_that_does_not_learn_is_named_once(tmp_path, between, kind, words):
    hook = {"torch_interval": 0, "on_failure": "raise"}
    runner = runner_for(tmp_path, Plain(between), epochs=21, hook=hook)
    runner.train()
    assert found(runner) == [(kind, "stem")]
    assert words in read_log(runner)


def test_a_gradient_that_comes_only_between_looks_counts(tmp_path):
    model = Plain(through(lambda x: x * (runner.iter % 10 == 4 or runner.iter == 0)))
    runner = runner_for(tmp_path, model, epochs=21, hook={"torch_interval": 0})
    runner.train()
    records = read_records(runner.log_dir, "layer_updates", layer="stem")
    assert [record["grad_norm"] > 0 for record in records] == [True] + [False] * 6
    assert alarms(runner) == []


def test_a_rate_of_zero_is_no_fault_and_a_layer_in_no_optimiser_is(tmp_path):
    runner = runner_for(tmp_path, epochs=21, hook={"torch_interval": 0})
    weights = [w for name, w in runner.model.named_parameters() if not name.startswith("stem")]
    runner.optim_wrapper = scaled_wrapper(runner.model, 1.0)
    runner.optim_wrapper.optimizer = torch.optim.SGD(weights, lr=0.0)
    runner.train()
    assert found(runner) == [("layer_not_learning", "stem")]
    assert "No optimiser holds the weights of stem" in read_log(runner)


@pytest.mark.parametrize(("scale", "underflows"), [(1.0, True), (2.0**16, False)])
def test_underflow_in_float16_depends_on_the_loss_scale(tmp_path, scale, underflows):
    model = Plain(through(lambda x: x * 1e-5))
    runner = runner_for(tmp_path, model, epochs=21, hook={"torch_interval": 0})
    runner.optim_wrapper = scaled_wrapper(model, scale)
    runner.optim_wrapper.cast_dtype = torch.float16
    runner.train()
    assert (("gradient_underflow", "stem") in found(runner)) == underflows


def test_the_sizes_are_those_of_the_real_update(tmp_path):
    batch = {"inputs": torch.randn(2, 2, 8, 8)}
    runner, twin = runner_for(tmp_path, batches=[batch]), Plain()
    runner.optim_wrapper = scaled_wrapper(runner.model, 1024.0)
    runner.train()
    twin(**batch, mode="loss")["loss"].backward()
    weight = torch.cat([w.detach().flatten() for w in twin.stem.parameters()]).norm().item()
    grad = torch.cat([w.grad.flatten() for w in twin.stem.parameters()]).norm().item()
    records = {r["layer"]: r for r in read_records(runner.log_dir, "layer_updates")}
    assert set(records) == {"stem", "norm", "residual.0", "residual.1", "head.0", "head.1"}
    sizes = [records["stem"][name] for name in ("grad_norm", "weight_norm", "update_ratio")]
    assert sizes == pytest.approx([grad, weight, 0.01 * grad / weight], rel=1e-2)


def test_a_compiled_function_stays_compiled(tmp_path):
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    runner = runner_for(tmp_path, Plain(torch.compile(lambda x: x.sin(), backend=backend)))
    runner.train()
    assert len(runs) == 6
    assert read_records(runner.log_dir, "op_accuracy", op="aten.convolution")

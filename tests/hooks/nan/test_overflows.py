"""What a loss scaler's overflows cost, and that it hides no fault."""

from collections import deque

import pytest
import torch
from mmengine.model import BaseModel
from torch.utils._python_dispatch import _get_current_dispatch_mode

from mmext.hooks.nan.tracer import NaNTracer
from tests.hooks.faults import planted
from tests.hooks.nan.test_origin import detector_runner, root_of_zero, scaled_wrapper, train
from tests.hooks.toy import make_runner

CALM = {"inputs": torch.tensor([1.0, -1.0])}
# Its gradient overflows ahead of the weight, where infinities of both signs make a NaN.
SPIKE = {**CALM, "gain": 1e3}
# Only the weight's own gradient overflows.
BRIGHT = {"inputs": torch.tensor([1e3, 0.0])}
FAULTY = {**CALM, "faulty": True}


class Half(BaseModel):
    """A product in float16. On a calm batch it overflows from a scale of 2**15 on."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(1e-3))
        self.passes = deque()  # A replay would get a copy of a list.

    def forward(self, inputs, gain=2.0, faulty=False, mode="loss"):
        if mode != "loss":
            return [{} for _ in inputs]
        self.passes.append(
            "traced" if isinstance(_get_current_dispatch_mode(), NaNTracer) else "plain"
        )
        x = (self.weight.half() * inputs.half()).float()
        return {"loss": (root_of_zero(x) if faulty else x * gain).sum()}


def run(folder, batches, scale, *, hook=True, growth=2000, static=False, **settings):
    hooks = [{"type": "mmext.OpAccuracyHook", "report": False}] * hook
    runner = make_runner(folder, hooks, epochs=1, model=Half(), batches=batches)
    runner.optim_wrapper = scaled_wrapper(runner.model, scale, **settings)
    runner.optim_wrapper.loss_scaler.set_growth_interval(growth)
    runner.optim_wrapper._scale_update_param = scale if static else None
    events = [event for event in train(runner) if event["kind"] == "not_finite"]
    return events, runner.model, runner.optim_wrapper.loss_scaler.get_scale()


@pytest.mark.parametrize(
    ("batches", "scale", "settings", "last_scale"),
    [
        pytest.param([CALM] * 6, 2.0**18, {}, 2.0**14, id="at the start"),
        pytest.param([CALM] * 9, 2.0**14, {"growth": 2}, 2.0**14, id="after each growth"),
        pytest.param([CALM, BRIGHT, CALM], 2.0**10, {}, 2.0**9, id="of a weight's gradient"),
        pytest.param([CALM] * 6, 2.0**17, {"accumulative_counts": 2}, 2.0**15, id="accumulated"),
    ],
)
def test_an_ordinary_overflow_is_not_replayed(tmp_path, batches, scale, settings, last_scale):
    events, model, reached = run(tmp_path, batches, scale, **settings)
    assert (events, reached) == ([], last_scale)
    assert list(model.passes) == ["plain"] * len(batches)


def test_an_overflow_that_looks_like_a_fault_costs_one_plain_step_and_no_weight(tmp_path):
    batches = [{"inputs": torch.tensor([1.0, -0.5])}, SPIKE, CALM]
    events, model, reached = run(tmp_path / "on", batches, 2.0**10)
    assert (events, reached, list(model.passes)) == ([], 2.0**9, ["plain"] * 4)
    _, alone, _ = run(tmp_path / "off", batches, 2.0**10, hook=False)
    assert model.weight == alone.weight != Half().weight


@pytest.mark.parametrize(
    ("batches", "scale", "settings", "found_at"),
    [
        pytest.param([CALM, CALM, FAULTY, CALM], 2.0**15, {}, 3, id="once"),
        pytest.param([FAULTY] * 6, 2.0**4, {}, 5, id="from the start"),
        pytest.param([CALM] * 2 + [FAULTY] * 3, 2.0**4, {"growth": 2}, 4, id="after growth"),
        pytest.param([FAULTY] * 3, 2.0**9, {"static": True}, 2, id="at a fixed scale"),
        pytest.param([{**CALM, "gain": torch.nan}], 2.0**16, {}, 1, id="in the loss"),
    ],
)
def test_a_real_nan_is_traced(tmp_path, batches, scale, settings, found_at):
    (event,), _, _ = run(tmp_path, batches, scale, **settings)
    assert event["iter"] == found_at
    assert event["op"] == ("aten::mul" if "gain" in batches[0] else "SqrtBackward0")


@pytest.mark.parametrize(("scale", "failures"), [(2.0**20, 0), (2.0**-2, 1)])
def test_a_kernel_may_overflow_where_its_reference_does_not(tmp_path, scale, failures):
    """As the columns' gradient does on a GPU. At a small scale that is a fault."""

    def overflowing(output, args):
        return output * (torch.inf if failures or args[0].abs().max() > 100 else 1)

    runner = detector_runner(tmp_path, hook={"report": False})
    runner.optim_wrapper = scaled_wrapper(runner.model, scale)
    with planted("deform_conv2d", "backward", overflowing):
        kinds = [event["kind"] for event in train(runner)]
    assert kinds == ["not_finite", "op_mismatch"] * failures
    assert runner.optim_wrapper.loss_scaler.get_scale() < scale

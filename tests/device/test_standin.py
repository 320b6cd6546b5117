"""The stand-in refuses what a real device refuses. Other tests would pass in vain if it did not."""

import inspect

import pytest
import torch

from mmext import ops
from tests.device import standin
from tests.device.processes import in_own_process

REFUSED = {
    "x + torch.ones(3)": "two devices",
    "torch.cat([x, torch.ones(3)])": "two devices",
    "torch.ones(3)[x.long()]": "a tensor on cpu",
    "x.index_put((x.long(),), torch.ones(3))": "two devices",
    "ops.box_iou_rotated(x.new_ones(2, 5), torch.ones(3, 5))": "same device",
    "x.numpy()": "no NumPy view",
    "x.double()": "has no torch.float64",
    "torch.zeros(2, dtype=torch.float64, device=x.device)": "has no torch.float64",
    "torch.ones(2).double().to(x.device)": "has no torch.float64",
}
WAITS = {
    "(x * torch.tensor(2.0)).sum()": 0,
    "x.to('cpu', non_blocking=True)": 0,
    "x.clone().__setitem__(x > 0, 2)": 0,
    "ops.box_iou_rotated(x.new_ones(2, 5), x.new_ones(3, 5))": 0,
    "ops.nms_rotated(x.new_ones(3, 5), x, 0.5)": 1,
    "ops.batched_nms(x.new_ones(3, 4), x, x.long(), dict(iou_threshold=0.5))": 1,
    "[ops.active_rotated_filter(x.new_ones(1, 1, 1, 3, 3), table) for _ in 'twice']": 1,
    "x.repeat_interleave(x.long())": 1,
    "x.repeat_interleave(x.long(), output_size=3)": 0,
    "x.sum().item()": 1,
    "bool(x.any())": 1,
    "x.tolist()": 1,
    "x[x > 0]": 1,
    "x[torch.tensor([0])]": 1,
    "x.new_tensor([1, 2])": 1,
    "torch.ones(2).to(x.device)": 1,
}


def try_expressions():
    backend = standin.install(as_gpu=True, has_float64=False)
    x = torch.ones(3, device=standin.NAME)
    table = ops.rotation_indices(1, 8, 3).to(x.device)
    outcomes = {}
    for expression in (*REFUSED, *WAITS):
        with backend.counting_waits() as waits:
            try:
                eval(expression, {"torch": torch, "ops": ops, "x": x, "table": table})
                outcomes[expression] = waits.total()
            except (RuntimeError, TypeError, ValueError) as error:
                outcomes[expression] = str(error)
    with backend.counting_waits() as waits:
        _, line = x.cpu(), inspect.currentframe().f_lineno
    return {**outcomes, "places": [place for place, _ in waits], "line": line}


@pytest.fixture(scope="module")
def outcomes():
    return in_own_process(try_expressions)


@pytest.mark.parametrize("expression", REFUSED)
def test_what_is_refused(outcomes, expression):
    assert REFUSED[expression] in str(outcomes[expression])


@pytest.mark.parametrize("expression", WAITS)
def test_what_makes_the_host_wait(outcomes, expression):
    assert outcomes[expression] == WAITS[expression]


def test_a_wait_is_charged_to_its_line(outcomes):
    assert outcomes["places"] == [f"{__file__}:{outcomes['line']}"]

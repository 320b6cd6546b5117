"""The operators on a device for which mmext has no kernels, and which has no float64."""

import warnings

import pytest
import torch
from torch.utils._pytree import tree_map

from mmext import apis, ops
from mmext.ops.runtime.observers import as_tuple
from tests.device import standin
from tests.device.processes import in_own_process
from tests.ops.test_every_operator import DIFFERENTIABLE, SPECS, over, requiring_grad

CPU = torch.device("cpu")


def moved(args, device):
    def move(arg):
        if isinstance(arg, torch.Tensor):
            return arg.to(device, copy=True)
        return device if isinstance(arg, torch.device) else arg

    return tree_map(move, args)


def results(spec, args):
    return as_tuple(spec.kernel(*args))


def gradients(spec, args):
    args = requiring_grad(spec, args)
    leaves = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    outputs = [output for output in results(spec, args) if output.requires_grad]
    return torch.autograd.grad(outputs, leaves, [output.detach().cos() for output in outputs])


def faults(function, spec, device):
    """How what ``function`` gives on the device differs from what it gives on the CPU."""
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        for args in spec.samples(dtype, CPU):
            there, here = (function(spec, moved(args, place)) for place in (device, CPU))
            if any(tensor.device != device for tensor in there):
                found.append(f"{dtype} results are on {[str(t.device) for t in there]}")
            try:
                torch.testing.assert_close(moved(there, CPU), here, rtol=0, atol=0, equal_nan=True)
            except AssertionError as error:
                found.append(str(error))
    return found


def under_autocast(device):
    """The input is lowered, as by a layer before it, and the weight is not."""
    input = torch.ones(1, 4, 5, 5, device=device, dtype=torch.bfloat16)
    offset, weight = torch.zeros(1, 18, 3, 3, device=device), torch.ones(2, 4, 3, 3, device=device)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        output = ops.deform_conv2d(input, offset, weight)
    return [str(output.dtype), output.cpu().unique().tolist()]


def run_operators():
    standin.install(has_float64=False)
    device = torch.device(standin.NAME, 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = {f"{s.name} {s.direction}": faults(results, s, device) for s in SPECS}
        found |= {f"{s.name} autograd": faults(gradients, s, device) for s in DIFFERENTIABLE}
        found["autocast"] = under_autocast(device)
        found["selfcheck"] = str(apis.selfcheck(standin.NAME))
    return found | {"warnings": [str(w.message) for w in caught if w.category is UserWarning]}


@pytest.fixture(scope="module")
def found():
    return in_own_process(run_operators)


@over(SPECS)
def test_results_are_the_cpus_and_on_the_device(found, spec):
    assert found[f"{spec.name} {spec.direction}"] == []


@over(DIFFERENTIABLE)
def test_gradients_are_the_cpus_and_on_the_device(found, spec):
    assert found[f"{spec.name} autograd"] == []


def test_one_warning_gives_the_remedy(found):
    (warning,) = found["warnings"]
    assert standin.NAME in warning
    assert "kernels for CPUs and CUDA. If the copies cost too much, use one of those" in warning


def test_autocast_lowers_the_deformable_convolution(found):
    assert found["autocast"] == ["torch.bfloat16", [36]]


def test_the_self_check_leaves_out_float64(found):
    checks = 3 * len(SPECS)
    assert f"{checks} of {checks} checks passed" in found["selfcheck"]
    assert f"Device: {standin.NAME}" in found["selfcheck"]
    assert "float64" not in found["selfcheck"]

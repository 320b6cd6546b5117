"""Checks in float16 of values so small that they are subnormal."""

import re

import pytest
import torch

from mmext import ops
from mmext.ops.runtime.accuracy import FLOAT16_STEP, check, measure
from mmext.ops.runtime.observers import as_tuple
from mmext.ops.spec import Pair

pytestmark = pytest.mark.usefixtures("device")

SPECS = {f"{s.name}-{s.direction}": s for s in ops.registered_ops() if hasattr(s.kernel, "_schema")}
BACKWARD = [name for name in SPECS if name.endswith("-backward")]
CONVOLUTIONS = [name for name in SPECS if "deform_conv2d" in name]
SAMPLERS = [name for name in SPECS if re.search(r"(roi|feature)_\w+-forward", name)]


def scaled_samples(spec, factor):
    """Samples with their gradients scaled, or in a forward pass their first tensor or pyramid."""
    names = [argument.name for argument in spec.kernel._schema.arguments]
    for args in spec.samples(torch.float16, torch.empty(0).device):
        yield tuple(
            arg * factor
            if torch.is_tensor(arg) and (place == 0 or re.match(r"grad_|input\d", name))
            else arg
            for place, (name, arg) in enumerate(zip(names, args, strict=True))
        )


def flushed(output):
    return output.masked_fill(output.abs() < torch.finfo(torch.float16).tiny, 0)


@pytest.mark.parametrize(
    ("name", "factor"),
    [(name, 1e-6) for name in SPECS]
    + [(name, factor) for name in sorted({*BACKWARD, *CONVOLUTIONS}) for factor in (1e-5, 1e-7)],
)
def test_a_sound_kernel_passes(name, factor):
    spec = SPECS[name]
    for args in scaled_samples(spec, factor):
        result = check(spec, args, spec.kernel(*args))
        assert result.passed, result


@pytest.mark.parametrize(
    ("factor", "spoil"),
    [
        pytest.param(1, lambda output: output * 1.005, id="ordinary"),
        pytest.param(1e-4, lambda output: output * 1.05, id="small"),
        pytest.param(1e-6, lambda output: output * 2, id="doubled"),
        pytest.param(1e-6, flushed, id="flushed"),
    ],
)
@pytest.mark.parametrize("name", BACKWARD)
def test_a_fault_in_any_gradient_is_caught(name, factor, spoil):
    spec = SPECS[name]
    args = next(scaled_samples(spec, factor))
    outputs = as_tuple(spec.kernel(*args))
    # A pyramid has an empty gradient for each level that it lacks.
    filled = [(index, output) for index, output in enumerate(outputs) if output.numel()]
    assert filled
    for index, output in filled:
        spoilt = (*outputs[:index], spoil(output), *outputs[index + 1 :])
        assert not check(spec, args, spoilt).passed, index


@pytest.mark.parametrize("name", SAMPLERS)
def test_subnormal_features_that_are_flushed_are_caught(name):
    spec = SPECS[name]
    args = next(scaled_samples(spec, 1e-6))
    output, *rest = as_tuple(spec.kernel(*args))
    assert not check(spec, args, (flushed(output), *rest)).passed


def test_assignment_by_half_precision_ious_is_caught():
    spec = SPECS["max_iou_assign-forward"]
    args = next(scaled_samples(spec, 1))
    match, best = spec.kernel(*args)
    assert check(spec, args, (match, best)).passed
    assert not check(spec, args, (match, best.half().float())).passed


def test_a_pyramid_level_without_positives_in_a_wide_deformable_convolution():
    """Small weights leave the columns' gradient a few steps, and a large call is cut."""
    spec = SPECS["deform_conv2d-backward"]
    grad, input = torch.randn(2, 64, 4, 4) * 1e-6, torch.randn(2, 64, 4, 4)
    offset, weight = torch.randn(2, 18, 4, 4), torch.randn(64, 64, 3, 3) * 0.02
    tensors = (grad.half(), input.half(), offset, weight.half())
    args = (*tensors, [1, 1], [1, 1], [1, 1], 1, 1, [True] * 3)
    grads = spec.kernel(*args)
    assert check(spec, args, grads).passed
    assert not check(spec, args, (grads[0] * 2, *grads[1:])).passed
    assert not check(spec, args, (*grads[:2], grads[2] * 1.2)).passed


def test_the_allowance_is_for_each_element_and_for_float16_alone():
    def passes(steps, dtype=torch.float16, rule="relative", underflow=0.0):
        expected = torch.tensor([16.0, 0, 0]) * FLOAT16_STEP
        actual = (expected + torch.tensor(steps) * FLOAT16_STEP).to(dtype)
        return measure(Pair(actual, expected, rule, underflow=underflow)).passed

    assert passes([1, 1, -1])
    assert not passes([2, 0, 0])
    assert not passes([1, 0, 0], torch.bfloat16)
    assert not passes([1, 0, 0], rule="exact")
    assert passes([0, 3, 0], underflow=torch.tensor([0, 2, 0]))
    assert not passes([0, 0, 3], underflow=torch.tensor([0, 2, 0]))
    assert not passes([0, 0, 3], underflow=torch.inf)

"""The deformable convolutions follow torch's setting for TF32, and so does their threshold."""

import subprocess
import sys

import pytest
import torch

from mmext import ops
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import as_tuple

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SPECS = [spec for spec in ops.registered_ops() if "deform_conv2d" in spec.name]
over_specs = pytest.mark.parametrize("spec", SPECS, ids=lambda s: f"{s.name}-{s.direction}")


@pytest.fixture
def allow_tf32():
    yield lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    torch.backends.cuda.matmul.allow_tf32 = False


def in_tf32(arg):
    """Rounded to ten bits after the point."""
    return ((arg.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@over_specs
def test_the_threshold_is_wider_only_where_tf32_may_have_run(spec, allow_tf32):
    args = next(iter(spec.samples(torch.float32, CPU)))
    names = (argument.name for argument in spec.kernel._schema.arguments)
    factors = ("input", "weight", "grad_output")
    outputs = spec.kernel(
        *(in_tf32(arg) if name in factors else arg for name, arg in zip(names, args, strict=True))
    )
    assert not check(spec, args, outputs, ran_on=CUDA).passed
    allow_tf32()
    assert check(spec, args, outputs, ran_on=CUDA).passed
    assert not check(spec, args, outputs).passed
    assert not check(spec, args, [out * 1.01 for out in as_tuple(outputs)], ran_on=CUDA).passed

    args = next(iter(spec.samples(torch.float64, CPU)))
    outputs = [out * 1.0003 for out in as_tuple(spec.kernel(*args))]
    assert not check(spec, args, outputs, ran_on=CUDA).passed


def test_no_other_operator_has_that_threshold():
    assert [spec for spec in ops.registered_ops() if spec.follows_tf32] == SPECS


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_each_way_to_allow_it_is_seen():
    """In its own process, since torch refuses a mix of its two interfaces from then on."""
    code = """if True:
        import torch
        from mmext.ops.runtime.accuracy import _tf32_is_allowed as allowed
        print(allowed())
        torch.backends.fp32_precision = "tf32"
        print(allowed())
        torch.backends.cuda.matmul.fp32_precision = "ieee"
        print(allowed())
        torch.set_float32_matmul_precision("high")
        print(allowed())
    """
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["False", "True", "False", "True"]


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0),
    reason="needs a GPU with TF32",
)
def test_on_a_gpu_the_products_follow_the_setting(allow_tf32):
    shapes = (2, 64, 32, 32), (2, 18, 32, 32), (64, 64, 3, 3)
    args = [torch.randn(shape, device=CUDA) for shape in shapes]
    exact = ops.deform_conv2d(*(arg.double() for arg in args), padding=1)

    def error():
        return (ops.deform_conv2d(*args, padding=1) - exact).abs().mean() / exact.abs().mean()

    assert error() < 1e-5
    allow_tf32()
    assert 1e-5 < error() < 3e-3

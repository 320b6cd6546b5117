import random

import pytest
import torch
import torch.nn.functional as F

from mmext import ops
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import observing

pytestmark = pytest.mark.usefixtures("device")

SETTINGS = ("stride", "padding", "dilation", "groups", "deform_groups")


def checked_calls(function):
    """Runs `function`, holds each whole operator call against its reference, and returns them."""
    calls = []
    with observing(calls.append):
        function()
    for call in calls:
        for actual, expected in zip(call.outputs, reference_of(call), strict=True):
            torch.testing.assert_close(
                actual.double(), expected, rtol=1e-4, atol=1e-4 * scale(expected), equal_nan=True
            )
    return calls


def reference_of(call):
    result = call.spec.reference(*call.args)
    return (result.detach(),) if isinstance(result, torch.Tensor) else result


def scale(tensor):
    return float(tensor.nan_to_num().abs().mean()) if tensor.numel() else 1


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("deform_conv2d", ("input", "offset", "weight")),
        ("modulated_deform_conv2d", ("input", "offset", "mask", "weight", "bias")),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_golden(golden, name, tensors, layout):
    for case in golden[name].values():
        leaves = {key: case[key].clone().requires_grad_() for key in tensors}
        leaves["input"] = case["input"].clone(memory_format=layout).requires_grad_()
        output = getattr(ops, name)(**leaves, **{key: case[key] for key in SETTINGS})
        output.backward(case["grad_output"])
        assert output.is_contiguous(memory_format=layout)
        torch.testing.assert_close(output, case["output"], rtol=1e-5, atol=1e-5)
        for key, leaf in leaves.items():
            torch.testing.assert_close(leaf.grad, case[f"grad_{key}"], rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("seed", range(30))
def test_any_geometry(seed):
    rng = random.Random(seed)
    limits = [(1, 3), (5, 11), (1, 3), (1, 3), (0, 2), (1, 2)]
    groups, size, kernel, stride, padding, dilation = (
        (rng.randint(*r), rng.randint(*r)) for r in limits
    )
    batch, group_sizes = rng.randint(1, 3), rng.choices([1, 2, 5, 8, 16, 19], k=2)
    channels = group_sizes[0] * groups[1]
    x = torch.randn(batch, channels * groups[0], *size, requires_grad=True)
    weight = torch.randn(group_sizes[1] * groups[0], channels, *kernel, requires_grad=True)
    plain = F.conv2d(x.double(), weight.double(), None, stride, padding, dilation, groups[0])
    offset = torch.randn(batch, groups[1] * 2 * kernel[0] * kernel[1], *plain.shape[2:])

    def convolve(offset):
        return ops.deform_conv2d(x, offset, weight, stride, padding, dilation, *groups)

    torch.testing.assert_close(convolve(offset * 0), plain.float(), rtol=1e-4, atol=1e-4)
    checked_calls(lambda: convolve(offset.requires_grad_()).square().sum().backward())


def modulated_case(batch, channels, side, filters, deform_groups=1):
    shapes = [
        (batch, channels, side, side),
        (batch, 18 * deform_groups, side, side),
        (batch, 9 * deform_groups, side, side),
        (filters, channels, 3, 3),
        (filters,),
    ]
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def both_passes():
        output = ops.modulated_deform_conv2d(*leaves, padding=1, deform_groups=deform_groups)
        return output, *torch.autograd.grad(output, leaves, output.detach().sin())

    return leaves, both_passes


@pytest.mark.parametrize(
    "sizes",
    [(2, 300, 17, 270, 2), (5, 3, 165, 2, 1)],
    ids=["several panels and chunks", "several slabs"],
)
def test_large_calls_are_right_on_any_thread_count(sizes, with_threads):
    _, both_passes = modulated_case(*sizes)
    if sizes[0] == 5:  # Slabs are sized by the largest tensor: here the offsets.
        assert 5 * 18 * 165**2 > 2**21
    for call in checked_calls(both_passes):
        assert check(call.spec, call.args, call.outputs).passed
    one = with_threads(1, both_passes)
    for threads in (2, 5):
        torch.testing.assert_close(with_threads(threads, both_passes), one, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_deterministic_gradients_are_right_and_repeat(dtype, with_threads):
    leaves = [
        leaf.detach().to(dtype).requires_grad_() for leaf in modulated_case(2, 16, 4, 4, 2)[0]
    ]

    def both_passes():
        output = ops.modulated_deform_conv2d(*leaves, padding=1, deform_groups=2)
        return torch.autograd.grad(output, leaves, output.detach().sin())

    calls = []
    with observing(calls.append):
        first = with_threads(1, both_passes)
    assert all(check(call.spec, call.args, call.outputs).passed for call in calls)
    torch.testing.assert_close(with_threads(1, both_passes), first, rtol=0, atol=0)


@pytest.mark.parametrize("channels", [1, 3, 12, 37, 136, 1028])
def test_gradients_are_right_for_any_number_of_channels(channels, with_threads):
    """On a GPU they decide how many lanes share a point, and how many points a block takes."""
    _, both_passes = modulated_case(1, channels, 2, 2)
    assert len(checked_calls(both_passes)) == 2
    with_threads(1, lambda: checked_calls(both_passes))


def test_only_needed_gradients_are_computed():
    leaves, _ = modulated_case(1, 4, 5, 4)
    for index in range(5):
        tensors = [leaf if i == index else leaf.detach() for i, leaf in enumerate(leaves)]
        output = ops.modulated_deform_conv2d(*tensors, padding=1)
        (backward,) = checked_calls(output.sum().backward)
        assert [grad.numel() > 0 for grad in backward.outputs] == [i == index for i in range(5)]


@pytest.mark.parametrize("batch", [0, 3])
def test_any_batch_whatever_im2col_step_is(batch):
    layer = ops.DeformConv2d(2, 4, 3, padding=1, im2col_step=2)
    x = torch.ones(batch, 2, 1, 1)
    output = layer(x, torch.zeros(batch, 18, 1, 1))
    output.sum().backward()
    assert output.shape == (batch, 4, 1, 1)
    assert layer.weight.grad.sum() == 8 * batch


@pytest.mark.parametrize("far", [1e3, -1e3, 2.0**32, 1e30, torch.inf, -torch.inf])
def test_a_sample_off_the_map_is_zero_even_if_the_map_is_nan(far):
    x = torch.full((1, 9, 2, 2), torch.nan, requires_grad=True)
    offset = torch.full((1, 2, 2, 2), far, requires_grad=True)
    output = ops.deform_conv2d(x, offset, torch.ones(1, 9, 1, 1))
    output.sum().backward()
    assert not any(tensor.any() for tensor in (output, x.grad, offset.grad))


def test_a_nan_offset_spoils_only_the_outputs_that_use_it():
    leaves, both_passes = modulated_case(2, 9, 5, 3)
    leaves[1].data[1, 7, 2, 3] = torch.nan
    expected = torch.zeros(2, 3, 5, 5, dtype=torch.bool)
    expected[1, :, 2, 3] = True
    assert torch.equal(both_passes()[0].isnan(), expected)
    checked_calls(lambda: ops.modulated_deform_conv2d(*leaves, padding=1).sum().backward())
    checked_calls(both_passes)


def test_a_tap_exactly_one_cell_before_the_map_has_no_gradient():
    offset = torch.zeros(1, 18, 1, 1, requires_grad=True)
    ones = torch.ones(1, 1, 3, 3)
    checked_calls(ops.deform_conv2d(ones[..., :1, :1], offset, ones, padding=1).sum().backward)
    assert offset.grad.flatten().tolist() == [0] * 8 + [-1, -1] + [0] * 8


def test_offsets_keep_their_precision_on_a_wide_map():
    x = (torch.arange(70_000) % 2).float().view(1, 1, 1, -1)
    offset = torch.tensor([0, 1e-3]).view(1, 2, 1, 1).expand(1, 2, 1, 70_000)
    output = ops.deform_conv2d(x, offset, torch.ones(1, 1, 1, 1))
    assert output[0, 0, 0, -2].item() == pytest.approx(1e-3)


def test_autocast_lowers_the_features_but_not_the_offsets(device):
    leaves, both_passes = modulated_case(1, 4, 5, 4)
    calls = []
    with observing(calls.append), torch.autocast(device.type, torch.bfloat16):
        output, *grads = both_passes()
    low, full = torch.bfloat16, torch.float32
    assert [arg.dtype for arg in calls[0].args[:5]] == [low, full, full, low, low]
    assert [output.dtype, *(grad.dtype for grad in grads)] == [low] + [full] * len(leaves)
    assert all(check(call.spec, call.args, call.outputs).passed for call in calls)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("stride", 0),
        ("stride", (1, 1, 1)),
        ("padding", -1),
        ("padding", "same"),
        ("padding", 2**62),
        ("dilation", 0),
        ("groups", 0),
        ("groups", 3),
        ("deform_groups", 3),
        ("bias", True),
        ("weight", torch.ones(4, 4, 3, 3).double()),
        ("input", torch.ones(1, 4, 2, 2)),
        ("offset", torch.ones(1, 18, 5, 5)),
    ],
)
def test_refusals(argument, value, device):
    value = value.to(device) if torch.is_tensor(value) else value
    tensors = {"input": (1, 4, 5, 5), "offset": (1, 18, 3, 3), "weight": (4, 4, 3, 3)}
    arguments = {name: torch.ones(shape) for name, shape in tensors.items()}
    with pytest.raises((ValueError, TypeError), match=f"deform_conv2d: {argument} must be .*got "):
        ops.deform_conv2d(**{**arguments, argument: value})


def test_the_modulated_module_is_a_convolution_when_at_rest():
    layer = ops.ModulatedDeformConv2d(4, 6, 3, stride=2, padding=1, groups=2)
    torch.nn.init.normal_(layer.bias)
    x = torch.randn(2, 4, 6, 6)
    output = layer(x, torch.zeros(2, 18, 3, 3), torch.ones(2, 9, 3, 3))
    plain = F.conv2d(x.double(), layer.weight.double(), layer.bias.double(), 2, 1, groups=2)
    torch.testing.assert_close(output, plain.float())
    with pytest.raises(ValueError, match="ModulatedDeformConv2d: groups must divide"):
        ops.ModulatedDeformConv2d(4, 6, 3, groups=4)

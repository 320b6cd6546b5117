"""The kernels of ``torch.ops.mmext_layers``, against torch's own layers in float64."""

import pytest
import torch
from torch.nn import functional as F

from mmext.models.layers.cpu import specs
from mmext.ops import instruction_sets, use_instruction_set
from mmext.ops.kernels import layers
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import as_tuple

LAST = torch.channels_last
TYPES = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)]
)
# Channels that fill no vector, whole panels and a rest, and several chunks. The large maps have
# more rows than are taken at once, in either pass.
FORMS = [
    ("winograd", 5, 3, (50, 47), 3, 1, 1),
    ("winograd", 70, 37, (34, 33), 3, 1, 1),
    ("winograd", 140, 33, (5, 7), 3, 1, 1),
    ("direct", 270, 70, (5, 7), 1, 1, 0),
    ("direct", 131, 37, (17, 19), 1, 1, 0),
    ("direct", 20, 9, (7, 6), 1, 2, 0),
    ("direct", 35, 33, (27, 26), 3, 2, 1),
    ("direct", 19, 18, (4, 5), 3, 1, 2),
    ("direct", 3, 40, (25, 30), 7, 2, 3),
    ("direct", 4, 5, (3, 2), 7, 1, 3),
    ("depthwise", 37, 37, (11, 21), 5, 1, 2),
    ("depthwise", 3, 3, (9, 35), 3, 2, 1),
    ("depthwise", 19, 19, (9, 35), 3, 2, 1),
    ("depthwise", 24, 24, (6, 19), 3, 1, 0),
    ("depthwise", 21, 21, (7, 20), 4, 3, 2),
    ("depthwise", 16, 16, (2, 1), 7, 1, 3),
]


def assert_near(results, expected, tolerance):
    for result, right in zip(results, expected, strict=True):
        assert result.shape == right.shape
        assert (result - right).abs().max() < tolerance * right.abs().max()


def convolution_case(form, dtype, layout=torch.contiguous_format):
    """A function that runs all passes, and their right results."""
    method, channels, filters, size, side, stride, padding = form
    torch.manual_seed(0)
    groups = channels if method == "depthwise" else 1
    x, weight = (
        torch.randn(shape, dtype=dtype).contiguous(memory_format=layout)
        for shape in ((2, channels, *size), (filters, channels // groups, side, side))
    )
    scale, shift = torch.randn(2, filters, dtype=dtype)
    wide = x.double().detach().requires_grad_()
    folded = (weight.double() * scale.view(-1, 1, 1, 1)).requires_grad_()
    y = F.conv2d(wide, folded, shift.double(), stride, padding, 1, groups)
    grad, residual = torch.randn(2, *y.shape, dtype=dtype)
    of_input, of_weight = torch.autograd.grad(y, [wide, folded], grad.double())

    def run():
        window = method, stride, padding
        results = [
            layers.convolution(x, weight, *window, scale, shift, None, "none"),
            layers.convolution(x, weight, *window, scale, shift, residual, "relu"),
            layers.convolution(x, weight, *window, scale, shift, None, "silu"),
            layers.convolution_backward_weight(grad, x, weight, *window),
        ]
        if stride == 1:
            results.append(layers.convolution_backward_input(grad, weight, method, padding, scale))
        return results

    return run, [y, F.relu(y + residual), F.silu(y), of_weight, *[of_input] * (stride == 1)]


def batch_norm_case(activation, dtype, shape=(3, 21, 19, 20), mean=1):
    torch.manual_seed(0)
    x, grad, residual = torch.randn(3, *shape, dtype=dtype)
    given = [x + mean, *torch.randn(2, shape[1], dtype=dtype), *[residual] * (activation != "silu")]
    wide = [tensor.double().detach().requires_grad_() for tensor in given]
    y = F.batch_norm(wide[0], None, None, *wide[1:3], training=True) + sum(wide[3:])
    y = getattr(F, activation, torch.clone)(y)
    variance, centre = torch.var_mean(wide[0], (0, 2, 3), correction=0)

    def run():
        x, weight, bias, *added = given
        options = 1e-5, activation
        output, statistics = layers.batch_norm(x, weight, bias, (*added, None)[0], *options)
        of_input, of_added, (of_bias, of_weight) = layers.batch_norm_backward(
            grad, x, output, statistics, weight, bias, *options, bool(added)
        )
        return [output, *statistics, of_input, of_weight, of_bias, *[of_added] * len(added)]

    return run, [y, centre, variance, *torch.autograd.grad(y, wide, grad.double())]


def on_each_instruction_set(run, expected, tolerance):
    for name in instruction_sets():
        with use_instruction_set(name):
            assert_near(run(), expected, tolerance)


@TYPES
@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_convolutions(form, layout, dtype, tolerance):
    on_each_instruction_set(*convolution_case(form, dtype, layout), tolerance)


@TYPES
@pytest.mark.parametrize("activation", ["none", "relu", "silu"])
def test_batch_norm(activation, dtype, tolerance):
    on_each_instruction_set(*batch_norm_case(activation, dtype), tolerance)


def test_a_mean_far_from_zero_leaves_the_variance_its_digits():
    run, expected = batch_norm_case("none", torch.float32, mean=1e4)
    assert_near(run()[1:3], expected[1:3], 1e-6)


@pytest.mark.parametrize("window", [(3, 2, 1), (2, 2, 0), (13, 1, 6), (3, 4, 0)])
def test_max_pooling_is_torchs_with_nan_and_infinity(window):
    torch.manual_seed(0)
    x = torch.randn(2, 21, 9, 37) - 9
    x[0, 1, 4, 4], x[1, 2] = torch.nan, -torch.inf
    for name in instruction_sets():
        with use_instruction_set(name):
            results = layers.max_pool(x, *window), F.max_pool2d(x, *window)
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_an_activation_passes_nan_on(activation):
    x = torch.tensor([torch.nan, torch.inf, -200, 200, 0]).view(1, 1, 1, 5)
    y = layers.convolution(x, torch.ones(1, 1, 1, 1), "direct", 1, 0, None, None, None, activation)
    torch.testing.assert_close(y, getattr(F, activation)(x), equal_nan=True)


def test_no_result_depends_on_the_threads():
    runs = [convolution_case(form, torch.float32)[0] for form in FORMS]
    runs.append(batch_norm_case("silu", torch.float32)[0])
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append([result for run in runs for result in run()])
    finally:
        torch.set_num_threads(before)
    for others in results[1:]:
        assert all(map(torch.equal, results[0], others))


@pytest.mark.parametrize(("method", "side"), [("winograd", 30), ("direct", 12)])
def test_an_images_result_does_not_depend_on_its_batch(method, side):
    torch.manual_seed(0)
    x, rest = torch.randn(3, 70, side, side), (method, 1, 1, None, None, None, "none")
    weight = torch.randn(35, 70, 3, 3)
    alone, together = (layers.convolution(batch, weight, *rest) for batch in (x[1:2], x))
    assert torch.equal(alone, together[1:2])


@pytest.mark.parametrize(
    ("changes", "wrong"),
    [
        (dict(weight=torch.ones(4, 2, 3, 3)), "weight"),
        (dict(weight=torch.ones(4, 3, 3, 2)), "weight"),
        (dict(weight=torch.ones(4, 3, 1, 1)), "side, stride and padding"),
        (dict(weight=torch.ones(4, 3, 13, 13), method="direct"), "weight"),
        (dict(weight=torch.ones(4, 3, 7, 7), method="direct"), "side, stride and padding"),
        (dict(method="depthwise"), "weight"),
        (dict(method="fft"), "method"),
        (dict(scale=torch.ones(3)), "scale"),
        (dict(shift=torch.ones(5)), "shift"),
        (dict(residual=torch.ones(1, 4, 4, 3)), "residual"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(changes, wrong):
    args = dict(input=torch.ones(1, 3, 4, 4), weight=torch.ones(4, 3, 3, 3), method="winograd")
    args |= dict(stride=1, padding=1, scale=None, shift=None, residual=None, activation="none")
    with pytest.raises(ValueError, match=f"convolution: {wrong} must"):
        layers.convolution(*(args | changes).values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("spec", specs.ALL, ids=lambda spec: f"{spec.name} {spec.direction}")
def test_each_spec_passes_its_kernel_and_fails_a_wrong_one(spec, dtype):
    for args in spec.samples(dtype, torch.device("cpu")):
        outputs = as_tuple(spec.kernel(*args))
        assert check(spec, args, outputs).passed
        assert not check(spec, args, [output * 1.01 for output in outputs]).passed

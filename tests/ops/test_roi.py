import dataclasses
import functools
import math
import os

import pytest
import torch

from mmext import ops
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import observing

pytestmark = pytest.mark.usefixtures("device")

LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
POOLERS = {
    "pool": ops.RoIPool((2, 3)),
    "pool-torchvision": ops.RoIPool((2, 3), convention="torchvision"),
    "align": ops.RoIAlign((2, 3)),
    "align-max": ops.RoIAlign((2, 3), pool_mode="max"),
    "align-fixed": ops.RoIAlign((2, 3), sampling_ratio=2),
    "rotated": ops.RoIAlignRotated((2, 3), 1.0),
}
every_pooler = pytest.mark.parametrize("pooler", POOLERS.values(), ids=POOLERS)


def rois_for(pooler, rows, dtype=torch.float32):
    """From rows of (batch, x1, y1, x2, y2). A rotated pooler gets them turned a little."""
    rois = torch.as_tensor(rows, dtype=dtype).reshape(-1, 5)
    if not isinstance(pooler, ops.RoIAlignRotated):
        return rois
    centres, sides = rois[:, 1:3] / 2 + rois[:, 3:] / 2, rois[:, 3:] - rois[:, 1:3]
    return torch.cat([rois[:, :1], centres, sides, torch.full_like(rois[:, :1], 0.4)], 1)


def scattered_rows(count, width, height):
    """For two images. Some cross the map's border."""
    size = torch.tensor([width, height])
    corners = (torch.rand(count, 2) - 0.2) * size
    sides = torch.rand(count, 2) * size * 0.7
    return torch.cat([torch.arange(count)[:, None] % 2, corners, corners + sides], 1)


def both_passes(pooler, input, rois):
    input = input.detach().requires_grad_()
    output = pooler(input, rois)
    return output, *torch.autograd.grad(output, input, output.detach().cos())


def assert_checks_pass(function, whole=True):
    calls = []
    with observing(calls.append):
        result = function()
    assert len(calls) == 2
    for call in calls:
        spec = dataclasses.replace(call.spec, shrink=None) if whole else call.spec
        comparison = check(spec, call.args, call.outputs)
        assert comparison.passed, (spec.direction, comparison)
    return result


@LAYOUTS
@pytest.mark.parametrize("name", ["roi_pool", "roi_align", "roi_align_rotated"])
def test_golden(golden, name, layout):
    for label, case in golden[name].items():
        settings = {k: case[k] for k in ("sampling_ratio", "aligned", "clockwise") if k in case}
        choices = [settings]
        if name == "roi_pool":  # The conventions agree on integer RoIs, unless those are reversed.
            ordered = label == "integer" and (case["rois"][:, 3:] >= case["rois"][:, 1:3]).all()
            choices = [{"convention": c} for c in ["torchvision", *["mmcv"] * bool(ordered)]]
        for options in choices:
            input = case["input"].clone(memory_format=layout).requires_grad_()
            size, scale = case["output_size"].tolist(), case["spatial_scale"]
            output = getattr(ops, name)(input, case["rois"], size, scale, **options)
            (grad,) = torch.autograd.grad(output, input, case["grad_output"])
            assert output.is_contiguous(memory_format=layout)
            assert grad.is_contiguous(memory_format=layout)
            tolerance = 0 if name == "roi_pool" else 1e-5
            torch.testing.assert_close(output, case["output"], rtol=0, atol=tolerance)
            torch.testing.assert_close(grad, case["grad_input"], rtol=0, atol=1e-5)


@every_pooler
@LAYOUTS
def test_many_channels_are_right_on_any_thread_count(pooler, layout, with_threads):
    input = torch.randn(2, 275, 9, 10).contiguous(memory_format=layout)
    corners = torch.rand(14, 2) * 10 - 2
    rows = torch.cat([torch.arange(14)[:, None] % 2, corners, corners + torch.rand(14, 2) * 9], 1)
    run = functools.partial(both_passes, pooler, input, rois_for(pooler, rows))
    assert_checks_pass(run)
    one = with_threads(1, lambda: assert_checks_pass(run, whole=False))
    torch.testing.assert_close(with_threads(3, run), one, rtol=0, atol=0)


@every_pooler
@pytest.mark.parametrize("channels", [1, 7, 15, 16])
def test_few_channels_give_the_same_in_both_layouts(pooler, channels):
    """On a GPU, the layout and the channels decide which threads share a bin."""
    input, rois = torch.randn(2, channels, 9, 18), rois_for(pooler, scattered_rows(7, 18, 9))
    planar = assert_checks_pass(lambda: both_passes(pooler, input, rois))
    input = input.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(both_passes(pooler, input, rois), planar)


@pytest.mark.parametrize(
    "pooler",
    [*POOLERS.values(), ops.RoIAlignRotated((2, 3), 1.0, 2, aligned=False, clockwise=True)],
    ids=[*POOLERS, "rotated-fixed"],
)
def test_the_deterministic_gradient_misses_no_roi_and_repeats(pooler, with_threads):
    """A GPU shares the map out in patches, and each skips the RoIs that seem not to reach it."""
    awkward = [
        [0, 8, 4, 8, 4],  # no size, on the corner of a patch
        [1, 7.5, 1, 7.5, 12],
        [0, 20, 12, 3, 2],  # reversed
        [1, -1.4, -1.4, -0.1, -0.1],  # off the map, but near enough to count
        [0, 21.1, 13.1, 21.9, 13.9],
        [1, -1e9, 3, 1e9, 5],
        [0, 0, 0, 1e3, 1e3],
        [0, 2, math.nan, 4, 4],
    ]
    rois = rois_for(pooler, torch.cat([scattered_rows(32, 21, 13), torch.tensor(awkward)]))
    if rois.shape[1] == 6:
        rois[:32, 5] = torch.arange(32) * math.pi / 12
    input = torch.randn(2, 2, 13, 21, dtype=torch.float64)
    run = functools.partial(both_passes, pooler, input, rois)
    first = with_threads(1, lambda: assert_checks_pass(run))
    torch.testing.assert_close(first, run(), rtol=1e-12, atol=1e-12)
    torch.testing.assert_close(with_threads(1, run), first, rtol=0, atol=0)


@every_pooler
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_roi_that_is_not_finite_gives_zeros_and_no_gradient(pooler, value):
    rois = rois_for(pooler, [0, 1, 1, 4, 4])
    rois = rois.repeat(rois.shape[1], 1).fill_diagonal_(value)
    assert not any(t.any() for t in both_passes(pooler, torch.rand(1, 2, 6, 6) + 1, rois))


@every_pooler
def test_no_rois(pooler):
    output, grad = both_passes(pooler, torch.ones(2, 3, 4, 4), rois_for(pooler, []))
    assert output.shape == (0, 3, 2, 3)
    assert torch.equal(grad, torch.zeros(2, 3, 4, 4))


@every_pooler
@pytest.mark.parametrize("batch", [-1, 2, 1e30])
def test_a_wrong_batch_index(pooler, batch, device):
    arguments = pooler, torch.ones(2, 1, 4, 4), rois_for(pooler, [batch, 0, 0, 3, 3])
    if device.type == "cuda" or os.environ.get("MMEXT_TEST_CUDA_ON_HOST"):
        assert not any(tensor.any() for tensor in both_passes(*arguments))
    else:
        with pytest.raises(
            ValueError, match=r"batch index .* below the batch size, 2, got .* row 0"
        ):
            both_passes(*arguments)


@every_pooler
@pytest.mark.parametrize("far", [1e3, 1e9, 1e30])
def test_huge_reversed_and_distant_rois(pooler, far):
    rows = [
        [0, 0, 0, far, far],
        [0, -far, 1, far, 3],
        [0, far, far, 2 * far, 2 * far],
        [0, 4, 4, 1, 1],
    ]
    input, rois = torch.randn(1, 2, 5, 6), rois_for(pooler, rows)
    if far > 1e15:  # Float64 can no longer tell one sample from the next.
        assert all(tensor.isfinite().all() for tensor in both_passes(pooler, input, rois))
    else:
        assert_checks_pass(lambda: both_passes(pooler, input, rois))


@every_pooler
def test_half_precision_features_take_float32_rois(pooler):
    input = torch.randn(1, 2, 3, 3000).bfloat16()
    rois = rois_for(pooler, [0, 2990.3, 0, 2995.6, 2])
    output, grad = assert_checks_pass(lambda: both_passes(pooler, input, rois))
    assert output.dtype == grad.dtype == torch.bfloat16


def pooled(values, row, size=1, scale=1.0, **options):
    input, rois = torch.tensor(values)[None, None], torch.tensor([row], dtype=torch.float32)
    output, indices = ops.roi_pool(input.float(), rois, size, scale, return_indices=True, **options)
    return output.flatten().tolist(), indices.flatten().tolist()


def test_which_maximum_wins():
    assert pooled([[-3, -1], [-1, -2]], [0, 0, 0, 1, 1]) == ([-1], [1])
    assert pooled([[1, -math.inf, -math.inf]], [0, 1, 0, 2, 0]) == ([-math.inf], [1])
    value, index = pooled([[math.inf, math.nan, 5, math.nan]], [0, 0, 0, 3, 0])
    assert math.isnan(value[0])
    assert index == [1]
    assert pooled([[7, 8]], [0, 1, 0, 2, 0], (1, 2)) == ([8, 0], [1, -1])


def test_the_two_conventions():
    ramp = [list(range(10))]
    # 2.5 to 6 without rounding, and 3 to 6 inclusive with it.
    assert pooled(ramp, [0, 5, 0, 11, 0], (1, 2), 0.5)[0] == [4, 5]
    assert pooled(ramp, [0, 5, 0, 11, 0], (1, 2), 0.5, convention="torchvision")[0] == [4, 6]
    assert pooled(ramp, [0, 5, 0, 2, 0]) == ([0], [-1])
    assert pooled(ramp, [0, 5, 0, 2, 0], convention="torchvision") == ([5], [5])


@pytest.mark.parametrize("convention", ["mmcv", "torchvision"])
def test_integer_bins_are_exact(convention):
    for cells in range(1, 60):
        values, _ = pooled(
            [list(range(64))], [0, 2, 0, cells + 1, 0], (1, 7), convention=convention
        )
        assert values == [2 - (-(i + 1) * cells // 7) - 1 for i in range(7)]


def test_the_tensorflow_form():
    input = torch.randn(2, 5, 6, 3, requires_grad=True)
    rois = torch.tensor([[1, 0, 2, 3, 5], [0, 4, 1, 2, 0], [1, 9, 9, 12, 12]])
    output, indices = ops.roi_pool_nhwc(input, rois, (2, 1))
    assert output.shape == indices.shape == (3, 2, 1, 3)
    assert torch.equal(output[0, 1, 0], input[1, 2:4, 2:].amax((0, 1)))
    assert torch.equal(output[1, 0, 0], input[0, 4, 1])
    assert torch.equal(input.flatten()[indices[:2]], output[:2])
    assert indices[2].unique().tolist() == [-1]
    output.sum().backward()
    assert input.grad.sum() == 12
    with pytest.raises(TypeError, match="roi_pool_nhwc: rois must be of an integer type"):
        ops.roi_pool_nhwc(input, rois.float(), 2)


def test_the_maximum_of_samples():
    ramp = torch.tensor([1.0, 2, 3, 4]).expand(1, 1, 4, 4)
    rois = torch.tensor([[0, 0.5, 1, 2.5, 3], [0, 3, 1, 9, 3]])
    for sign, expected in ((1, [2.5, 4]), (-1, [-1.5, 0])):
        output = ops.roi_align(sign * ramp, rois, 1, 1.0, 2, "max")
        assert output.flatten().tolist() == expected


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("output_size", 0),
        ("output_size", (1, 2, 3)),
        ("spatial_scale", 0.0),
        ("spatial_scale", math.nan),
        ("sampling_ratio", 10**9),
        ("pool_mode", "median"),
    ],
)
def test_refusals(argument, value):
    with pytest.raises(ValueError, match=f"roi_align: {argument} must be .*, got "):
        ops.roi_align(
            torch.ones(1, 1, 2, 2), torch.zeros(1, 5), **{"output_size": 2, argument: value}
        )

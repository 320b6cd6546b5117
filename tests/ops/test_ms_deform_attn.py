import math

import pytest
import torch
from torch.nn import functional

from mmext.ops import ms_deform_attn, registered_ops
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.library import on_gpu
from mmext.ops.runtime.observers import as_tuple, observing
from mmext.ops.specs.ms_deform_attn import level_tables

pytestmark = pytest.mark.usefixtures("device")

FORWARD, BACKWARD = (spec for spec in registered_ops() if spec.name == "ms_deform_attn")


def inputs(sizes=((3, 4), (2, 1)), images=2, queries=3, heads=2, channels=5, points=2):
    value = torch.randn(images, sum(map(math.prod, sizes)), heads, channels)
    shape = (images, queries, heads, len(sizes), points)
    locations = torch.rand(*shape, 2) * 1.4 - 0.2
    return [value, *level_tables(sizes, value.device), locations, torch.rand(shape)]


def both_passes(value, shapes, starts, locations, weights, function=ms_deform_attn):
    leaves = [tensor.detach().requires_grad_() for tensor in (value, locations, weights)]
    output = function(leaves[0], shapes, starts, *leaves[1:])
    grad = torch.arange(output.numel()).view_as(output).cos().to(output.dtype)
    return output, *torch.autograd.grad(output, leaves, grad)


def checked(*args):
    """Both passes, held to their references."""
    calls = []
    with observing(calls.append):
        results = both_passes(*args)
    assert [check(c.spec, c.args, c.outputs).passed for c in calls] == [True, True]
    return results


def by_grid_sample(value, shapes, starts, locations, weights):
    output = 0
    for level, ((height, width), start) in enumerate(zip(shapes.tolist(), starts, strict=True)):
        maps = value[:, start : start + height * width].permute(0, 2, 3, 1).flatten(0, 1)
        grid = 2 * locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        samples = functional.grid_sample(
            maps.unflatten(2, (height, width)), grid, align_corners=False
        )
        samples = samples.unflatten(0, (len(value), -1))
        output = output + torch.einsum("bhcqp,bqhp->bqhc", samples, weights[:, :, :, level])
    return output.flatten(2)


def test_the_reference_is_torchs_bilinear_sampling():
    args = [arg.double() if arg.is_floating_point() else arg for arg in inputs()]
    torch.testing.assert_close(
        both_passes(*args, FORWARD.reference), both_passes(*args, by_grid_sample)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_on_the_centres_of_cells_the_gradient_takes_the_references_side(dtype):
    args = inputs([(7, 333)], images=1, queries=20, heads=1)
    size = torch.tensor([333, 7], dtype=dtype)
    args[3] = ((args[3] * size).round() + 0.5) / size
    checked(*args)


@pytest.mark.parametrize("far", [math.inf, -math.inf, 3e38, -3e38, 2.0**31, 1.7])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_sample_off_the_map_is_zero_and_reads_no_key(far, axis):
    args = inputs(images=1, queries=1)
    args[0].fill_(math.nan)
    args[3][..., axis] = far
    assert not any(result.any() for result in checked(*args))


def test_a_location_that_is_nan_shows_in_its_own_head_only():
    args = inputs()
    args[3][1, 2, 0, 1, 1, 0] = math.nan
    output, grad_value, _, grad_weights = checked(*args)
    assert output.isnan().nonzero().tolist() == [[1, 2, channel] for channel in range(5)]
    assert grad_weights.isnan().nonzero().tolist() == [[1, 2, 0, 1, 1]]
    assert grad_value.isfinite().all()


def test_gradients_that_have_overflowed_are_no_alarm():
    args = inputs()
    grad = torch.randn(2, 3, 10).index_fill(1, torch.tensor(1), math.inf)
    assert check(BACKWARD, (grad, *args), BACKWARD.kernel(grad, *args)).passed


@pytest.mark.parametrize(
    "empty",
    [{"sizes": []}, {"sizes": [(0, 3), (2, 0)]}, {"points": 0}, {"channels": 0}, {"heads": 0}],
    ids=str,
)
def test_nothing_to_sample_gives_zeros(empty):
    assert not any(result.any() for result in checked(*inputs(**empty)))


def test_levels_may_have_spare_keys_between_them():
    value, shapes, _, *rest = inputs(queries=9)
    value = torch.cat([value, value], 1)
    grad_value = checked(value, shapes.int(), torch.tensor([1, 20]), *rest)[1]
    assert grad_value.abs().sum((0, 2, 3)).nonzero().flatten().tolist() == [*range(1, 13), 20, 21]


@pytest.mark.parametrize(
    ("size", "start"),
    [
        ((2, 2), 12),
        ((2, 1), 11),
        ((2, 1), -1),
        ((-2, -1), 12),
        ((2**32, 2**32), 12),
        ((2, 1), 2**63 - 1),
    ],
)
def test_a_level_that_is_out_of_place_is_refused_or_on_a_gpu_gives_nan(size, start, with_threads):
    args = inputs(images=1, queries=1)
    args[1:3] = torch.tensor([(3, 4), size]), torch.tensor([0, start])
    if on_gpu(args[0]):
        output, _, *grads = with_threads(1, lambda: checked(*args))
        assert all(result.isnan().all() for result in (output, *grads))
        return
    message = f"ms_deform_attn: spatial_shapes .* 14 keys.* from key {start} for level 1"
    with pytest.raises(ValueError, match=message):
        ms_deform_attn(*args)
    with pytest.raises(ValueError, match=message):
        BACKWARD.kernel(torch.ones(1, 1, 10), *args)


def test_sums_do_not_depend_on_the_threads(with_threads):
    args = inputs([(5, 6), (1, 2)], images=1, queries=40, heads=3, channels=80)
    first = with_threads(1, lambda: checked(*args))
    for threads in (2, 5):
        again = with_threads(threads, lambda: both_passes(*args))
        torch.testing.assert_close(again, first, rtol=0, atol=0)


def test_under_autocast_locations_keep_their_precision(device):
    args = inputs([(2, 900)], images=1)
    args[0] = args[0].bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        results = checked(*args)
    assert [result.dtype for result in results] == [torch.bfloat16] * 2 + [torch.float32] * 2
    torch.testing.assert_close(results[0], FORWARD.reference(*args).bfloat16())


def test_a_large_call_is_checked_by_a_sample_of_it(monkeypatch):
    monkeypatch.setattr("mmext.ops.specs.ms_deform_attn._CHECKED_PRODUCTS", 20)
    args = inputs(queries=6)
    for spec, given in ((FORWARD, args), (BACKWARD, [torch.randn(2, 6, 10), *args])):
        results = as_tuple(spec.kernel(*given))
        for seed in range(4):
            assert check(spec, given, results, seed=seed).passed
            assert not check(spec, given, tuple(1.01 * r for r in results), seed=seed).passed

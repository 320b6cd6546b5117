import copy
import functools

import pytest
import torch

from mmext import ops
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import observing
from tests.ops.test_roi import LAYOUTS, every_pooler, rois_for, scattered_rows

pytestmark = pytest.mark.usefixtures("device")


def layers_like(pooler, count):
    layers = [copy.copy(pooler) for _ in range(count)]
    for level, layer in enumerate(layers):
        layer.spatial_scale = 0.5**level
    return layers


def pyramid(channels, *sizes):
    return [torch.randn(2, channels, *size, requires_grad=True) for size in sizes]


def with_gradients(output, inputs):
    return output, *torch.autograd.grad(output, inputs, output.detach().cos())


def at_once(inputs, rois, levels, layers):
    return with_gradients(ops.multilevel_roi_extract(inputs, rois, levels, layers), inputs)


@every_pooler
@LAYOUTS
def test_it_equals_each_levels_own_layer(pooler, layout, with_threads):
    inputs = pyramid(17, (9, 18), (5, 9), (3, 4), (1, 2))
    inputs[0] = inputs[0].contiguous(memory_format=layout)
    rois, layers = rois_for(pooler, scattered_rows(9, 18, 9)), layers_like(pooler, 4)
    levels = torch.tensor([0, 1, 3, -2, 1, 9, 0, 1, 0], dtype=torch.int32)
    rows = [
        layers[level](inputs[level], roi[None])
        for roi, level in zip(rois, levels.clamp(0, 3).tolist(), strict=True)
    ]
    expected = with_gradients(torch.cat(rows) + 0 * inputs[2].sum(), inputs)
    run = functools.partial(at_once, inputs, rois, levels, layers)
    for actual in (run(), with_threads(1, run)):
        torch.testing.assert_close(actual, expected)
        assert actual[0].is_contiguous(memory_format=layout)
        assert [bool(grad.any()) for grad in actual[1:]] == [True, True, False, True]


def test_eight_levels_of_mixed_types_and_a_level_that_wants_no_gradient():
    inputs = [torch.full((1, 1, 2, 2), float(n), requires_grad=n != 0) for n in range(8)]
    inputs[5] = inputs[5].double()
    rois, levels = torch.tensor([[0.0, 0, 0, 1, 1]] * 8), torch.arange(8).flip(0)
    output = ops.multilevel_roi_extract(inputs, rois, levels, [ops.RoIAlign(1)] * 8)
    assert (output.dtype, output.flatten().tolist()) == (torch.float32, levels.tolist())
    grads = torch.autograd.grad(output, inputs[1:], output.detach())
    assert [grad.sum().item() for grad in grads] == list(range(1, 8))


@pytest.mark.parametrize("pooler", [ops.RoIPool(2), ops.RoIAlignRotated(2, 1.0)], ids=str)
def test_a_large_call_is_checked_on_a_part(pooler):
    inputs, calls = pyramid(6, (9, 18), (5, 9)), []
    rois = rois_for(pooler, scattered_rows(30, 18, 9))
    with observing(calls.append):
        at_once(inputs, rois, torch.arange(30) // 2 % 2, layers_like(pooler, 2))
    assert len(calls) == 2
    for call in calls:
        spoilt = [out * 1.001 if out.is_floating_point() else out for out in call.outputs]
        for seed in range(3):
            assert check(call.spec, call.args, call.outputs, seed=seed).passed
            assert not check(call.spec, call.args, spoilt, seed=seed).passed


class OwnLayer(ops.RoIAlign):
    pass


@pytest.mark.parametrize(
    ("count", "layers"),
    [
        (0, []),
        (2, [ops.RoIAlign(2)]),
        (9, [ops.RoIAlign(2)] * 9),
        (2, [ops.RoIAlign(2), ops.RoIAlign(3)]),
        (2, [ops.RoIAlign(2), ops.RoIPool(2)]),
        (1, [OwnLayer(2)]),
    ],
)
def test_layers_that_one_kernel_cannot_stand_for_are_refused(count, layers):
    inputs, levels = pyramid(1, *[(2, 2)] * count), torch.tensor([0])
    with pytest.raises(ValueError, match="multilevel_roi_extract: layers must be"):
        ops.multilevel_roi_extract(inputs, torch.zeros(1, 5), levels, layers)

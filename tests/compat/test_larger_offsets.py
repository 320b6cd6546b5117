"""Offsets and masks of a larger level than the output, as DyHead and GLIP pass them."""

import functools
import itertools

import pytest
import torch

from mmext import ops
from mmext.compat import accelerate
from mmext.ops.runtime.accuracy import check
from tests.compat.mmcv_calls import theirs, watched

OUTPUT = (3, 4)


def as_mmcv_reads(maps):
    """By the index in its kernel, which gets a pointer to one image and the output's size."""
    (height, width), channels = OUTPUT, maps.shape[1]
    cells = itertools.product(range(channels), range(height), range(width))
    index = [(channel * height + y) * width + x for channel, y, x in cells]
    return torch.stack([image.flatten()[index].view(channels, *OUTPUT) for image in maps])


def by_index(input, offset, mask, *rest):
    return ops.modulated_deform_conv2d(input, as_mmcv_reads(offset), as_mmcv_reads(mask), *rest)


def both_passes(convolve, size=(5, 8), layout=torch.contiguous_format):
    torch.manual_seed(0)
    shapes = [(3, 4, *OUTPUT), (3, 54, *size), (5, 4, 3, 3), (5,)]
    input, both, weight, bias = leaves = [torch.randn(one, requires_grad=True) for one in shapes]
    both = both.contiguous(memory_format=layout)
    output = convolve(input, both[:, :36], both[:, 36:].sigmoid(), weight, bias, 1, 1, 1, 1, 2)
    return output, *torch.autograd.grad(output.sin().sum(), leaves)


@pytest.mark.parametrize("size", [(5, 8), (3, 5)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_start_of_each_images_values_is_read_and_gets_the_gradient(size, layout):
    found = both_passes(theirs.modulated_deform_conv2d, size, layout)
    torch.testing.assert_close(found, both_passes(by_index, size))


def test_acceleration_reads_the_same(extension):
    with accelerate():
        found = both_passes(theirs.modulated_deform_conv2d)
    torch.testing.assert_close(found, both_passes(by_index))


def test_the_hooks_check_both_passes_of_such_a_call(extension):
    with watched() as calls:
        found = both_passes(theirs.modulated_deform_conv2d)
    own = [call for call in calls if call.spec.name == "mmcv.modulated_deform_conv2d"]
    assert [check(call.spec, call.args, call.outputs).passed for call in own] == [True, True]
    torch.testing.assert_close(found, both_passes(by_index))


@pytest.mark.parametrize(("library", "size"), [(ops, (5, 8)), (theirs, (2, 3))])
def test_mmexts_operator_stays_strict_and_nothing_is_read_past_the_end(library, size):
    with pytest.raises((ValueError, RuntimeError), match="offset"):
        both_passes(library.modulated_deform_conv2d, size)


def test_glips_convolutions_take_a_pyramid():
    from mmdet.models.dense_heads.atss_vlfusion_head import Conv3x3Norm, DyConv

    convolution = functools.partial(Conv3x3Norm, use_dcn=True, norm_type=["gn", 2])
    levels = [torch.randn(2, 4, *size) for size in [(9, 12), (5, 6), (3, 3)]]
    layer = DyConv(convolution, 4, 4, use_dcn=True)
    outputs = layer({"visual": levels, "lang": None})["visual"]
    sum(output.sum() for output in outputs).backward()
    assert [output.shape for output in outputs] == [level.shape for level in levels]
    assert layer.offset.weight.grad.abs().sum() > 0

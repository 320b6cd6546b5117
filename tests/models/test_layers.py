import math

import pytest
import torch
import torch.nn.functional as F

from mmext.models import AlignConv, ORConv2d, RotationInvariantPooling


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_or_conv_applies_turned_filters():
    conv = ORConv2d(3, 2, arf_config=(1, 4), padding=1, stride=2)
    torch.nn.init.normal_(conv.bias)
    clockwise = [conv.weight[:, :, 0].rot90(-turns, (2, 3)) for turns in range(4)]
    x = torch.randn(2, 3, 7, 6)
    expected = F.conv2d(x, torch.stack(clockwise, 1).flatten(0, 1), conv.bias, 2, 1)
    torch.testing.assert_close(conv(x), expected)


def test_or_conv_has_mmrotates_state():
    shapes = {k: list(v.shape) for k, v in ORConv2d(3, 2, arf_config=(4, 8)).state_dict().items()}
    assert shapes == {"weight": [2, 3, 4, 3, 3], "bias": [16], "indices": [4, 3, 3, 8]}


def test_stacked_or_convs_with_pooling_commute_with_a_quarter_turn():
    net = torch.nn.Sequential(
        ORConv2d(3, 4, arf_config=(1, 8), padding=1),
        ORConv2d(4, 2, arf_config=8, padding=1, groups=2),
        RotationInvariantPooling(16, 8),
    )
    x = torch.randn(1, 3, 9, 9)
    torch.testing.assert_close(net(x.rot90(1, (2, 3))), net(x).rot90(1, (2, 3)))


def test_or_conv_survives_conversions():
    conv, x = ORConv2d(3, 2), torch.randn(1, 3, 5, 5)
    weight, expected = conv.weight, conv(x)
    expected.sum().backward()
    conv.to(torch.float64, memory_format=torch.channels_last)
    assert conv.weight is weight
    assert weight.grad.dtype == torch.float64
    torch.testing.assert_close(conv(x.double()).float(), expected)
    assert conv.share_memory().weight.is_shared()
    assert conv.to("meta").weight.requires_grad


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pooling_takes_each_filters_maximum_in_any_layout(layout):
    x = torch.randn(2, 12, 3, 5).contiguous(memory_format=layout)
    pooled = RotationInvariantPooling(12, 4)(x)
    assert torch.equal(pooled, torch.stack([part.amax(1) for part in x.split(4, 1)], 1))
    assert pooled.is_contiguous(memory_format=layout)


def cell_boxes(height, width, stride, side, angle):
    y, x = torch.cartesian_prod(torch.arange(height), torch.arange(width)).T * float(stride)
    return torch.stack([x, y, *(torch.full_like(x, value) for value in (side, side, angle))], 1)


@pytest.mark.parametrize(("cells", "turns"), [(3, 0), (6, 0), (3, 1)])
def test_align_conv_on_squares_is_a_dilated_or_turned_convolution(cells, turns):
    conv = AlignConv(4, 3, strides=[4, 8], deform_groups=2)
    x = [torch.randn(2, 4, 5, 7), torch.randn(2, 4, 1, 2)]
    boxes = [
        cell_boxes(*level.shape[2:], stride, cells * stride, turns * math.pi / 2)
        for level, stride in zip(x, conv.strides, strict=True)
    ]
    weight = conv.deform_conv.weight.rot90(-turns, (2, 3))
    expected = [F.conv2d(v, weight, padding=cells // 3, dilation=cells // 3).relu() for v in x]
    torch.testing.assert_close(conv(x, torch.cat(boxes).expand(2, -1, -1)), expected)
    torch.testing.assert_close(conv(x, [boxes, boxes]), expected)


def test_align_conv_reads_each_images_own_box_and_gives_it_no_gradient():
    conv = AlignConv(1, 3, strides=[2])
    with torch.no_grad():
        conv.deform_conv.weight.zero_()[0, 0, 0, 2] = 1
    ramp = (torch.arange(12.0) + 100 * torch.arange(12.0)[:, None]).expand(2, 1, 12, 12)
    boxes = torch.tensor([[10, 12, 12, 6, math.atan2(3, 4)], [8, 8, 6, 12, 0]], requires_grad=True)
    (out,) = conv([ramp], boxes[:, None].expand(2, 144, 5))
    # The top right tap lies a third of w along the box and a third of h up it.
    x, y = 10 + 4 * 0.8 + 2 * 0.6, 12 + 4 * 0.6 - 2 * 0.8
    assert out[:, 0, 3, 9].tolist() == pytest.approx([x / 2 + 50 * y, 5 + 200], abs=1e-3)
    out.sum().backward()
    assert boxes.grad is None


def test_align_conv_keeps_its_offsets_exact_under_autocast():
    conv, x = AlignConv(8, 3, strides=[1]), torch.randn(1, 8, 1, 600)
    boxes = cell_boxes(1, 600, 1, 3, 0)[None]
    boxes[..., 0] = 300.3
    with torch.autocast("cpu", torch.bfloat16):
        (low,) = conv([x.bfloat16()], boxes)
    torch.testing.assert_close(low.float(), conv([x], boxes)[0], atol=0.03, rtol=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ORConv2d(1, 1, arf_config=None), "arf_config"),
        (lambda: ORConv2d(1, 1, (1, 3)), "square"),
        (lambda: RotationInvariantPooling(12, 8), "divide"),
        (lambda: RotationInvariantPooling()(torch.zeros(1, 12, 2, 2)), "multiple of 8"),
        (lambda: AlignConv(4, 2, [8]), "odd"),
        (lambda: AlignConv(4, 3, [8])([torch.zeros(1, 4, 2, 2)], torch.zeros(1, 3, 5)), "a cell"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()

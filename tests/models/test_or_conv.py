"""ORConv2d's paddings, and the symmetry that it is there for."""

import pytest
import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from torch import nn

from mmext.engine.errors import user_message
from mmext.models import ORConv2d, RotationInvariantPooling
from mmext.utils import conv_padding

four_or_eight = pytest.mark.parametrize("rotations", [4, 8])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def turn_error(conv, rotations, size=(7, 9)):
    """How far turning the image is from turning the pooled result."""
    net = nn.Sequential(conv, RotationInvariantPooling(nOrientation=rotations)).double()
    x = torch.randn(2, 3, *size, dtype=torch.float64)
    return (net(x.rot90(1, (2, 3))) - net(x).rot90(1, (2, 3))).abs().max().item()


@pytest.mark.parametrize("stride", [1, 2, (3, 2)])
@pytest.mark.parametrize("padding", ["valid", "same", "full", "causal"])
def test_takes_the_padding_names(padding, stride):
    conv, x = ORConv2d(3, 2, stride=stride, padding=padding, dilation=2), torch.randn(2, 3, 8, 6)
    nn.init.normal_(conv.bias)
    rows, columns = (conv_padding(x.size(2 + i), 3, padding, conv.stride[i], 2) for i in (0, 1))
    expected = F.conv2d(F.pad(x, columns + rows), conv.rotate_arf(), conv.bias, stride, 0, 2)
    torch.testing.assert_close(conv(x), expected)


@pytest.mark.parametrize("norm_cfg", [None, dict(type="BN"), dict(type="GN", num_groups=2)])
def test_a_conv_cfg_that_must_count_channels_is_told_so(norm_cfg):
    def message(channels, **options):
        kinds = dict(conv_cfg=dict(type="mmext.ORConv2d", **options), norm_cfg=norm_cfg)
        blocks = torch.nn.Sequential(*(ConvModule(8, 8, 1, **kinds) for _ in range(2)))
        with pytest.raises(RuntimeError) as caught:
            blocks(torch.rand(2, channels, 4, 4))
        return user_message(caught.value)

    assert "Add count_channels=True" in message(8)
    assert message(5, count_channels=True) is None


def test_builds_as_conv_cfg():
    block = ConvModule(3, 2, 3, 2, "same", conv_cfg=dict(type="mmext.ORConv2d", arf_config=(1, 4)))
    assert isinstance(block.conv, nn.Conv2d)
    assert block(torch.randn(1, 3, 8, 7)).shape == (1, 8, 4, 4)


@four_or_eight
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("padding", [1, "valid", "same", "full"])
def test_commutes_with_a_quarter_turn(padding, stride, rotations):
    conv = ORConv2d(3, 2, 3, (1, rotations), stride, padding, bias=False)
    assert turn_error(conv, rotations) < 1e-12


@four_or_eight
def test_a_plain_convolution_does_not(rotations):
    assert turn_error(nn.Conv2d(3, 2 * rotations, 3, padding=1, bias=False), rotations) > 0.1


@four_or_eight
def test_a_bias_per_rotation_breaks_the_symmetry_and_one_per_filter_does_not(rotations):
    conv = ORConv2d(3, 2, 3, (1, rotations), padding="same")
    nn.init.normal_(conv.bias)
    assert turn_error(conv, rotations) > 0.1
    conv.bias.data = conv.bias.data[::rotations].repeat_interleave(rotations)
    assert turn_error(conv, rotations) < 1e-12


@pytest.mark.parametrize(("stride", "padding"), [(1, "causal"), (2, "same"), (2, 1)])
def test_windows_that_lie_unevenly_on_the_image_break_the_symmetry(stride, padding):
    assert turn_error(ORConv2d(3, 2, 3, (1, 8), stride, padding, bias=False), 8, (8, 8)) > 0.1

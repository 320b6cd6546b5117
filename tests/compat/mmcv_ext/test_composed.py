"""The functions of the stand-in that are composed of torch's, through MMCV's wrappers."""

import itertools
import math
import sys

import pytest
import torch
from torch.nn import functional

from mmext import ops
from mmext.compat import install_mmcv_ext

install_mmcv_ext()
theirs = pytest.importorskip("mmcv.ops")
pytestmark = pytest.mark.skipif(
    sys.modules["mmcv._ext"].__spec__.origin != "mmext", reason="a compiled MMCV is installed"
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_same(actual, expected, *leaves):
    results = [[out, *torch.autograd.grad(out.sin().sum(), leaves)] for out in (actual, expected)]
    torch.testing.assert_close(*results)


def test_nms_match():
    dets = torch.tensor(
        [
            [0, 0, 2, 2, 0.5],
            [9, 9, 9, 9, 0.7],
            [0, 0, 4, 2, 0.9],
            [0, 0, 3, 2, 0.6],
            [3, 0, 5, 2, 0.1],
        ]
    )
    assert [group.tolist() for group in theirs.nms_match(dets, 0.5)] == [[2, 3, 0], [1], [4]]


@pytest.mark.filterwarnings("ignore:This overload of addmm")
def test_masked_convolution():
    layer = theirs.MaskedConv2d(3, 4, (3, 5), padding=(1, 2))
    features, mask = torch.randn(1, 3, 6, 7), torch.rand(1, 6, 7) > 0.5
    torch.testing.assert_close(layer(features, mask), layer(features) * mask)


@pytest.mark.parametrize("room", [1, 10_000])
def test_carafe(room, monkeypatch):
    monkeypatch.setattr("mmext.compat.mmcv_ext.composed._WINDOW_ELEMENTS", room)
    features, masks = leaf(2, 6, 3, 4), leaf(2, 18, 6, 8)
    windows = functional.unfold(features, 3, padding=1).view(2, 54, 3, 4)
    windows = functional.interpolate(windows, scale_factor=2).view(2, 2, 3, 9, 6, 8)
    expected = (windows * masks.view(2, 2, 1, 9, 6, 8)).sum(3).flatten(1, 2)
    assert_same(theirs.carafe(features, masks, 3, 2, 2), expected, features, masks)


ROIS = torch.tensor([[0, 1.3, 2.2, 15, 9.1], [1, -5.1, 3.3, 6, 22], [1, 2, 2, math.nan, 5]])


@pytest.mark.parametrize("ratio", [0, 2])
def test_deformable_roi_pooling_is_roi_align_of_moved_bins(ratio):
    features, offset, rois = leaf(2, 3, 8, 9), leaf(3, 2, 2, 3), ROIS.double()

    def pool(features, offset):
        return theirs.deform_roi_pool(features, rois, offset, (2, 3), 0.5, ratio, 0.1)

    assert_same(pool(features, None), ops.roi_align(features, rois, (2, 3), 0.5, ratio), features)
    output = pool(features, offset)
    for y, x in itertools.product(range(2), range(3)):
        shift = 0.1 * (rois[:, 3:] - rois[:, 1:3]) * offset[:, :, y, x].detach()
        moved = rois + functional.pad(shift.repeat(1, 2), (1, 0))
        expected = ops.roi_align(features, moved, (2, 3), 0.5, ratio)
        torch.testing.assert_close(output[..., y, x], expected[..., y, x])
    assert torch.autograd.gradcheck(pool, (features, offset), fast_mode=True)


def test_deformable_roi_pooling_of_no_rois_and_of_bad_ones():
    features = leaf(1, 2, 4, 4)
    theirs.deform_roi_pool(features, ROIS[:0], leaf(0, 2, 2, 2), 2).sum().backward()
    assert not features.grad.any()
    with pytest.raises(ValueError, match="below the batch size, 1, got 0 to 1"):
        theirs.deform_roi_pool(features, ROIS, None, 2)
    with pytest.raises(ValueError, match="Clip them to the image"):
        theirs.deform_roi_pool(features, ROIS[:1] * 1e20, None, 2)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("mode", ["iou", "iof"])
def test_bbox_overlaps_equals_mmcvs_plain_form(mode, aligned, offset):
    near = torch.rand(2, 30, 2) * 20
    first, second = torch.cat([near, near + 1 + torch.rand(2, 30, 2) * 20], 2)
    args = (first, second if aligned else second[:7], mode, aligned, offset)
    torch.testing.assert_close(theirs.bbox_overlaps(*args), theirs.bbox._bbox_overlaps_cpu(*args))
    assert theirs.bbox_overlaps(torch.ones(1, 4), torch.ones(1, 4), mode, aligned).item() == 0

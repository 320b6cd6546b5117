"""The change between planar and channels-last maps that the kernels make for themselves."""

import pytest
import torch

from mmext import ops

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("channels", [3, 16, 37, 70])
@pytest.mark.parametrize("size", [(1, 5), (4, 4), (7, 7), (13, 21)], ids=str)
def test_every_element_keeps_its_place(dtype, channels, size):
    """Sizes below a vector, of just one, and ragged past a vector and past a tile."""
    features = torch.randn(2, channels, *size, dtype=dtype, requires_grad=True)
    whole_maps = torch.tensor([[image, 0, 0, size[1] - 1, size[0] - 1] for image in (0.0, 1.0)])
    assert torch.equal(ops.roi_pool(features, whole_maps, size), features)

    identity = torch.eye(channels, dtype=dtype)[..., None, None]
    same = ops.deform_conv2d(features, features.new_zeros(2, 2, *size), identity)
    grad = torch.randn_like(features)
    assert torch.equal(same, features)
    assert torch.equal(torch.autograd.grad(same, features, grad)[0], grad)

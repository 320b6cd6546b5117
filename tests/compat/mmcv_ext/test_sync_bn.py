"""MMCV's ``SyncBatchNorm`` on the stand-in, against torch's norm of the whole batch."""

import pytest
import torch
from mmcv.ops import SyncBatchNorm

from mmext.compat.releases import mmcv_is_lite
from tests.support.forked import forked_ranks

pytestmark = pytest.mark.skipif(not mmcv_is_lite(), reason="a compiled MMCV is installed")


def trained(norm, images, directions):
    """The output, the gradients and the running statistics of one pass."""
    norm.weight.data, norm.bias.data = torch.tensor([0.5, -2, 1]), torch.tensor([1.0, 0, 3])
    images = images.detach().requires_grad_()
    output = norm(images)
    grads = torch.autograd.grad(output, [images, norm.weight, norm.bias], directions)
    return output, *grads, norm.running_mean, norm.running_var


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_without_a_process_group_it_is_a_batch_norm(dtype, layout):
    torch.manual_seed(0)
    batch = [(torch.randn(4, 3, 5, 6) + 2).to(dtype, memory_format=layout) for _ in range(2)]
    wide = trained(torch.nn.BatchNorm2d(3), *(tensor.float() for tensor in batch))
    expected = [tensor.to(dtype) for tensor in wide[:2]] + list(wide[2:])
    for found, wanted in zip(trained(SyncBatchNorm(3), *batch), expected, strict=True):
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4 + torch.finfo(dtype).eps)


def test_an_empty_batch_leaves_the_statistics():
    *_, mean, variance = trained(SyncBatchNorm(3), *torch.ones(2, 0, 3, 5, 6))
    assert (mean.tolist(), variance.tolist()) == ([0] * 3, [1] * 3)


def test_two_ranks_normalise_as_one():
    forked_ranks("-c", "import tests.compat.mmcv_ext.test_sync_bn as it; it.compare_as_a_rank()")


def compare_as_a_rank():
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    batch, rank = torch.randn(2, 4, 3, 5, 6), torch.distributed.get_rank()
    output, grad, weight, bias, *statistics = trained(torch.nn.BatchNorm2d(3), *batch)
    # A parameter's gradient is the ranks' mean, as under DDP.
    expected = output.chunk(2)[rank], grad.chunk(2)[rank], weight / 2, bias / 2, *statistics
    torch.testing.assert_close(trained(SyncBatchNorm(3), *batch.chunk(2, 1)[rank]), expected)
    torch.distributed.destroy_process_group()

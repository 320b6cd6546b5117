"""MMCV's wrappers of the sampling operators and losses, on the stand-in for its extension."""

import sys

import numpy as np
import pytest
import torch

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
    return torch.randn(shape, requires_grad=True)


def assert_same(name, *args):
    """Results, and the gradients of the arguments that ask for one."""
    leaves = [arg for arg in args if getattr(arg, "requires_grad", False)]
    results = []
    for library in (theirs, ops):
        output = getattr(library, name)(*args)
        values = torch.cat(output[:2], 1) if name == "chamfer_distance" else output
        results.append([output, leaves and torch.autograd.grad(values.sin().sum(), leaves)])
    torch.testing.assert_close(*results)


def test_sampling():
    features, rois = leaf(2, 8, 5, 6), torch.tensor([[0, 4, 5, 7, 3, 0.9], [1, 4, 3, 7, 9, -1]])
    assert_same("rotated_feature_align", features, torch.rand(60, 5) * 10, 0.5, 5)
    assert_same("riroi_align_rotated", features, rois, (2, 3), 0.5, 2, 4, True)
    assert_same("chamfer_distance", leaf(2, 5, 2), leaf(2, 7, 2))


@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 2, 3])])
def test_focal_losses(weight):
    logits, target = leaf(8, 3), torch.arange(8) % 4
    for reduction in ("none", "mean"):
        assert_same("sigmoid_focal_loss", logits, target, 1.5, 0.3, weight, reduction)
    assert_same("softmax_focal_loss", logits, target - 1, 1.5, 0.3, weight, "mean")


@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
def test_soft_nms(method):
    corners, scores = torch.rand(40, 2) * 20, torch.rand(40)
    boxes = torch.cat([corners, corners + 9], 1)
    assert_same("soft_nms", boxes, scores, 0.2, 0.4, 0.1, method, 1)
    assert_same("soft_nms", boxes[:0], scores[:0])
    config = {"type": "soft_nms", "iou_threshold": 0.2, "min_score": 0.1, "method": method}
    assert_same("batched_nms", boxes, scores, torch.arange(40) % 2, config)
    assert_same("soft_nms", boxes.numpy(), scores.numpy())
    assert all(isinstance(x, np.ndarray) for x in ops.soft_nms(boxes.numpy(), scores.numpy()))

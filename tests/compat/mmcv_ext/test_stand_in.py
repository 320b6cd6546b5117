"""MMCV's own Python wrappers, running on the stand-in for its extension."""

import os
import subprocess
import sys

import pytest
import torch

from mmext import ops
from mmext.compat import install_mmcv_ext

install_mmcv_ext()
theirs = pytest.importorskip("mmcv.ops")
pytestmark = pytest.mark.skipif(
    sys.modules["mmcv._ext"].__spec__.origin != "mmext", reason="a compiled MMCV is installed"
)


def assert_same(name, *args, **options):
    """Results, and the gradients of the arguments that ask for one."""
    leaves = [arg for arg in args if getattr(arg, "requires_grad", False)]
    results = []
    for library in (theirs, ops):
        output = getattr(library, name)(*args, **options)
        results.append([output, leaves and torch.autograd.grad(output.sin().sum(), leaves)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_box_operators():
    torch.manual_seed(0)
    boxes, scores, labels = torch.rand(60, 5) * 30, torch.rand(60), torch.arange(60) % 3
    corners = torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:4]], 1)
    assert_same("box_iou_rotated", boxes, boxes[:7], "iof", clockwise=False)
    assert_same("box_iou_rotated", boxes, boxes.flip(0), aligned=True)
    assert_same("nms", corners, scores, 0.3, 1, 0.2, 5)
    assert_same("nms_rotated", boxes, scores, 0.2, clockwise=False)
    assert_same("nms_rotated", boxes, scores, 0.2, labels)
    assert_same("batched_nms", corners, scores, labels, {"type": "nms", "iou_threshold": 0.3})


def test_nms_match_groups_each_kept_box_with_those_that_it_drops():
    dets = [[0, 0, 2, 1, 0.3], [5, 5, 6, 6, 0.5], [0, 0, 2, 2, 0.9], [0, 0, 2, 2.1, 0.4]]
    dets = torch.tensor([*dets, [0, 0, 2, 0.9, 0.2]])
    assert [g.tolist() for g in theirs.nms_match(dets, 0.5)] == [[2, 3, 0], [1], [4]]


def test_operators_with_gradients():
    assert_same("active_rotated_filter", leaf(2, 3, 4, 3, 3), ops.rotation_indices(4, 8))
    x, offset, weight = leaf(2, 6, 7, 8), leaf(2, 36, 4, 8), leaf(4, 3, 2, 3)
    settings = ((2, 1), (1, 2), (1, 2), 2, 3)
    assert_same("deform_conv2d", x, offset, weight, *settings)
    for bias in (None, leaf(4)):
        mask = leaf(2, 18, 4, 8)
        assert_same("modulated_deform_conv2d", x, offset, mask, weight, bias, *settings)


def test_roi_operators():
    x, rois = leaf(2, 3, 8, 9), torch.tensor([[0, 1, 2, 11, 9, 0.3], [1, 4, 3, 7, 20, -1]])
    assert_same("roi_pool", x, rois[:, :5], (2, 3), 0.5)
    assert_same("roi_align", x, rois[:, :5], (2, 3), 0.5, 0, "avg", False)
    assert_same("roi_align", x, rois[:, :5], (2, 3), 0.5, 2, "max", True)
    assert_same("roi_align_rotated", x, rois, (2, 3), 0.5, 2, True, True)


def test_a_function_that_is_not_supplied_names_itself_and_the_remedy():
    with pytest.raises(NotImplementedError, match=r"mmcv\._ext\.bbox_overlaps .*compiled MMCV"):
        sys.modules["mmcv._ext"].bbox_overlaps()
    assert not hasattr(sys.modules["mmcv._ext"], "no_such_function")


def run(code, **env):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)


def test_mmdetection_imports_with_no_import_line_and_no_build():
    result = run(
        "import sys; assert 'torch' not in sys.modules\n"
        "import mmdet.models; assert 'mmext.ops' not in sys.modules"
    )
    assert result.returncode == 0, result.stderr


def test_autoload_can_be_turned_off_and_undone():
    result = run(
        "import importlib.util as u, sys; found = lambda: print(bool(u.find_spec('mmcv._ext')))\n"
        "found(); from mmext.compat import *\n"
        "install_mmcv_ext(); install_mmcv_ext(); import mmcv._ext; found()\n"
        "uninstall_mmcv_ext(); found()",
        MMEXT_NO_AUTOLOAD="1",
    )
    assert result.stdout.split() == ["False", "True", "False"], result.stderr

"""MMCV's own Python wrappers, running on the stand-in for its extension."""

import inspect
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from mmengine.registry import MODELS

from mmext import ops
from mmext.compat import install_mmcv_ext
from mmext.compat.mmcv_ext import FUNCTIONS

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


def test_a_batch_need_not_be_a_multiple_of_im2col_step():
    x, layer = leaf(80, 4, 9, 9), theirs.DeformConv2d(4, 6, 3, padding=1, im2col_step=32)
    plain = torch.conv2d(x, layer.weight, padding=1)
    results = [
        (output, torch.autograd.grad(output.sin().sum(), [x, layer.weight]))
        for output in (layer(x, torch.zeros(80, 18, 9, 9)), plain)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_every_function_that_mmdetection_and_mmrotate_can_reach_is_supplied():
    """By what their code imports of ``mmcv.ops``, and what their configs name of it."""
    names = set()
    for spec in filter(None, map(find_spec, ["mmdet", "mmrotate"])):
        for path in Path(spec.origin).parent.rglob("*.py"):
            text = path.read_text("utf-8")
            for imported in re.findall(r"from mmcv\.ops\S* import (\([^)]*|.*)", text):
                names.update(re.findall(r"\w+", imported))
            names.update(re.findall(r"type='(\w+)'", text))
    found = {name: getattr(theirs, name, None) or MODELS.module_dict.get(name) for name in names}
    homes = {
        getattr(getattr(one, "__self__", one), "__module__", "") for one in found.values() if one
    }
    sources = (inspect.getsource(sys.modules[home]) for home in homes if "mmcv.ops." in home)
    called = {name for text in sources for name in re.findall(r"ext_module\.(\w+)", text)}
    assert {"sync_bn_backward_data", "nms_match", "carafe_forward"} <= called
    # These share a module with CARAFE, and nothing there asks for them.
    assert called - FUNCTIONS.keys() == {"carafe_naive_forward", "carafe_naive_backward"}
    assert not names & {"carafe_naive", "CARAFENaive"}


def test_roi_operators():
    x, rois = leaf(2, 3, 8, 9), torch.tensor([[0, 1, 2, 11, 9, 0.3], [1, 4, 3, 7, 20, -1]])
    assert_same("roi_pool", x, rois[:, :5], (2, 3), 0.5)
    assert_same("roi_align", x, rois[:, :5], (2, 3), 0.5, 0, "avg", False)
    assert_same("roi_align", x, rois[:, :5], (2, 3), 0.5, 2, "max", True)
    assert_same("roi_align_rotated", x, rois, (2, 3), 0.5, 2, True, True)


def test_a_function_that_is_not_supplied_names_itself_and_the_remedy():
    with pytest.raises(NotImplementedError, match=r"mmcv\._ext\.psamask_forward .*compiled MMCV"):
        sys.modules["mmcv._ext"].psamask_forward()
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

"""``mend()`` on the installed MMDetection and MMRotate."""

import collections
import importlib
import os
import pkgutil
import subprocess
import sys
from pathlib import Path
from pickle import UnpicklingError

import mmcv
import numpy as np
import pytest
import torch
from mmcv.utils.ext_loader import check_ops_exist
from mmengine.logging import HistoryBuffer
from mmengine.runner.checkpoint import CheckpointLoader
from mmengine.utils.dl_utils import mmcv_full_available

from mmext.compat import import_hooks, install_mmcv_ext, mend, mending, unmend
from mmext.compat.torch_versions import torch_before

needs_mmrotate = pytest.mark.skipif(
    importlib.util.find_spec("mmrotate") is None, reason="MMRotate is not installed"
)


@pytest.fixture
def log(monkeypatch):
    """Start unmended, and collect the lines that are logged."""
    mend()
    import mmdet.models  # noqa: F401

    lines = []
    monkeypatch.setattr("mmengine.logging.print_log", lambda line, *_: lines.append(line))
    monkeypatch.setattr(mending._sources, "applied", set(mending._sources.applied))
    unmend()
    yield lines
    mend()


def import_anew(name):
    before = sys.modules.pop(name, None)
    try:
        return importlib.import_module(name)
    finally:
        sys.modules.pop(name, None)
        if before is not None:
            sys.modules[name] = before


@pytest.mark.parametrize("package", ["mmdet", pytest.param("mmrotate", marks=needs_mmrotate)])
def test_mmcv_2_2_is_accepted_under_its_own_version_and_no_later_one(package, log, monkeypatch):
    monkeypatch.setattr(mmcv, "__version__", "2.2.0")
    monkeypatch.setattr(import_hooks, "mmcv_is_lite", lambda: False)
    with pytest.raises(AssertionError, match="incompatible"):
        import_anew(package)
    mend()
    assert import_anew(package).mmcv_version[:3] == (2, 2, 0)
    assert mmcv.__version__ == "2.2.0"
    monkeypatch.setattr(mmcv, "__version__", "2.3.0")
    with pytest.raises(AssertionError, match="incompatible"):
        import_anew(package)


def test_over_mmcv_lite_mmdetection_is_mended_unasked_and_says_so(log, monkeypatch):
    monkeypatch.setattr(mmcv, "__version__", "2.2.0")
    monkeypatch.setattr(import_hooks, "mmcv_is_lite", lambda: True)
    import_anew("mmdet")
    (line,) = log
    assert "MMDetection's refusal of MMCV 2.2" in line
    assert "MMEXT_MEND" not in os.environ


def test_over_mmcv_lite_mmyolos_limit_is_moved_unasked(log, tmp_path, monkeypatch):
    (tmp_path / "mmyolo").mkdir()
    (tmp_path / "mmyolo/__init__.py").write_text("mmcv_maximum_version = '2.1.0'\n")
    monkeypatch.syspath_prepend(tmp_path)
    for lite, limit in [(False, "2.1.0"), (True, "2.3.0")]:
        monkeypatch.setattr(import_hooks, "mmcv_is_lite", lambda lite=lite: lite)
        assert import_anew("mmyolo").mmcv_maximum_version == limit


@pytest.mark.parametrize(("setting", "lines"), [("1", 1), ("quiet", 0)])
def test_the_variable_stands_for_the_call_and_workers_do_not_repeat_the_line(log, setting, lines):
    os.environ["MMEXT_MEND"] = setting
    install_mmcv_ext()
    import_anew("mmdet")
    assert (len(log), os.environ["MMEXT_MEND"]) == (lines, "quiet")


@needs_mmrotate
def test_one_line_names_the_mends_and_a_second_call_changes_nothing(log):
    mended = mend()
    finders, loader = list(sys.meta_path), CheckpointLoader.load_checkpoint
    assert mend() == mended
    assert (sys.meta_path, CheckpointLoader.load_checkpoint) == (finders, loader)
    assert "MMRotate's refusal of MMDetection 3.3" in mended
    assert len(log) == 1
    assert all(phrase in log[0] for phrase in mended)


def test_a_module_that_was_imported_unmended_is_reported(log):
    mending._sources.applied.clear()
    assert "MMDetection's SSD prediction" not in mend()
    assert "cannot mend MMDetection's SSD prediction" in log[-1]
    assert "before mmdet.models.dense_heads.base_dense_head is imported" in log[-1]


def test_no_file_is_written_and_no_bytecode_is_trusted(log, tmp_path, monkeypatch):
    """A package that was imported unmended before, and so has bytecode with the fault in it."""
    source = tmp_path / "mmcls" / "__init__.py"
    source.parent.mkdir()
    source.write_text("mmcv_maximum_version = '2.1.0'\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    assert import_anew("mmcls").mmcv_maximum_version == "2.1.0"
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.py*")}
    assert len(files) == 2
    mend()
    assert import_anew("mmcls").mmcv_maximum_version == "2.3.0"
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.py*")} == files
    unmend()
    assert import_anew("mmcls").mmcv_maximum_version == "2.1.0"

    mend()
    code = "from mmext.compat import install_mmcv_ext as i; i(); import mmcls; print(vars(mmcls))"
    env = {**os.environ, "PYTHONPATH": f"{tmp_path}{os.pathsep}{Path(__file__).parents[2]}"}
    assert b"'2.3.0'" in subprocess.check_output([sys.executable, "-c", code], env=env)


def test_source_patches_keep_the_line_numbers():
    rows = import_hooks.SOURCE_PATCHES.values()
    assert not any("\n" in row.replacement or r"\n" in row.pattern for row in rows)


def test_only_mmengines_loader_reads_more_and_it_still_runs_no_code(log, tmp_path, monkeypatch):
    if torch_before("2.6"):  # It is not yet the default there.
        monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    good, bad = str(tmp_path / "good.pth"), str(tmp_path / "bad.pth")
    torch.save({"loss": HistoryBuffer([0.5], [1])}, good)
    torch.save({"loss": Path("other")}, bad)
    with pytest.raises(UnpicklingError):
        CheckpointLoader.load_checkpoint(good)
    mend()
    assert CheckpointLoader.load_checkpoint(good)["loss"].mean() == 0.5
    with pytest.raises(UnpicklingError):
        CheckpointLoader.load_checkpoint(bad)
    with pytest.raises(UnpicklingError):
        torch.load(good)


@pytest.mark.parametrize("ask", [mmcv_full_available, check_ops_exist])
def test_the_extension_is_found_by_a_python_without_find_loader(ask, log, monkeypatch):
    monkeypatch.delattr(pkgutil, "find_loader", raising=False)
    assert "MMEngine's and MMCV's calls of pkgutil.find_loader" in mend()
    assert ask() is True
    assert not hasattr(pkgutil, "find_loader")
    unmend()
    with pytest.raises(AttributeError, match="find_loader"):
        ask()
    monkeypatch.undo()


def test_mmdetections_ssd_head_predicts():
    mend()
    from mmdet.models import SSDHead
    from mmengine.config import ConfigDict

    head = SSDHead(
        num_classes=1,
        in_channels=[2],
        anchor_generator={
            "type": "mmdet.AnchorGenerator",
            "strides": [8],
            "ratios": [1],
            "scales": [1],
        },
        test_cfg=ConfigDict(nms={"type": "nms", "iou_threshold": 0.5}, nms_pre=9, max_per_img=9),
    )
    (found,) = head.predict_by_feat(
        [torch.zeros(1, 2, 2, 2)], [torch.zeros(1, 4, 2, 2)], None, [{"img_shape": (16, 16)}]
    )
    assert found.scores.tolist() == [0.5] * 4


def test_mmdetections_recall_takes_images_with_different_numbers_of_objects():
    mend()
    from mmdet.evaluation import eval_recalls

    boxes = np.array([[0.0, 0, 4, 4], [9, 9, 12, 12]])
    recall = eval_recalls([boxes, boxes[:1]], [boxes[:1], boxes], 2, 0.5, logger="silent")
    assert recall.item() == pytest.approx(2 / 3)


@pytest.mark.parametrize("left", [-30.0, 30.0])
def test_a_mask_outside_its_image_pastes_nothing(left):
    mend()
    from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask

    box = torch.tensor([[left, 2, left + 5, 6]])
    pasted, place = _do_paste_mask(torch.ones(1, 1, 4, 4), box, 16, 16, skip_empty=True)
    assert pasted.shape[1:] == torch.zeros(16, 16)[place].shape == (6, 0)


@needs_mmrotate
@pytest.mark.parametrize("box_type", ["rbox", "qbox"])
def test_mmrotates_map_is_right(box_type):
    mend()
    from mmrotate.evaluation import eval_rbbox_map
    from mmrotate.structures import rbox2qbox

    boxes = torch.tensor([[20, 20, 30, 8, 0.5], [70, 60, 30, 8, -1], [70, 60, 30, 8, 0.5]])
    boxes = (boxes if box_type == "rbox" else rbox2qbox(boxes)).numpy()
    truth = {"bboxes": boxes[:2], "labels": np.zeros(2, int)}
    truth |= {"bboxes_ignore": boxes[:0], "labels_ignore": np.zeros(0, int)}
    # A hit, a miss and a hit.
    found = np.column_stack([boxes, [0.9, 0.7, 0.8]])
    score, _ = eval_rbbox_map([[found]], [truth], use_07_metric=False, box_type=box_type)
    assert score == pytest.approx((1 + 2 / 3) / 2)
    assert not hasattr(collections, "Sequence")


@needs_mmrotate
def test_the_loss_that_asks_for_cuda_runs_on_the_cpu():
    mend()
    from mmrotate.models.losses import BCConvexGIoULoss

    target = torch.tensor([[0.0, 0, 8, 0, 8, 4, 0, 4]])
    inside = torch.tensor([[4.0, 2] * 5])
    near, far = (BCConvexGIoULoss()(torch.cat([target, inside], 1) + d, target) for d in (0.1, 3))
    assert 0 < near < far

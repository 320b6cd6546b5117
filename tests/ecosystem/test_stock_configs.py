"""The quick part of ``make check-ecosystem``, and the ways in which users start a stock config."""

import importlib.util
import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mmengine.config import Config

from mmext import apis
from mmext.engine.config_checks import require_scope_package
from mmext.engine.errors import user_message
from mmext.utils import UserError
from tests.ecosystem.check import Outcome, outcome_of_error, write_table
from tests.ecosystem.data import fit_to_data, write_data
from tests.ecosystem.families import BY_NAME, configs_of
from tests.ecosystem.speed import Speed
from tests.ecosystem.trial import HOOKS, DoesNotCount, Witness, try_family
from tests.support.forked import forked

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("mmrotate") is None, reason="MMRotate is not installed"
)

_BACKBONE = {"depth": 18, "stem_channels": 8, "base_channels": 8, "init_cfg": None}
_NECK = {"in_channels": [8, 16, 32, 64], "out_channels": 16}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    write_data(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def users_config(name, model):
    """A file that inherits a stock config, shrinks it, and adds the hooks with no import line."""
    family = BY_NAME[name]
    cfg = apis.load_config(family.path, cfg_options={"model": model})
    fit_to_data(cfg, family)
    settings = {key: cfg[key] for key in cfg if key == "model" or key.endswith("_dataloader")}
    for loader in ("train", "val", "test"):
        settings[f"{loader}_dataloader"]["persistent_workers"] = False
    settings |= {"train_cfg": {"max_epochs": 1}, "randomness": {"seed": 0}, "custom_hooks": HOOKS}
    lines = [f"{key} = {value!r}" for key, value in Config(settings).to_dict().items()]
    Path("mine.py").write_text("\n".join([f"_base_ = '{family.package}::{family.config}'", *lines]))
    return "mine.py"


def recorded(name):
    """The operators in a hook's records of all runs here, with phase and direction."""
    texts = [path.read_text() for path in Path("work_dirs").rglob(f"{name}.jsonl")]
    records = [json.loads(line) for text in texts for line in text.splitlines()]
    assert all(record.get("passed", True) for record in records)
    return {(r["phase"], r["op"], r["direction"]) for r in records if "op" in r}


def test_mmdetections_own_scripts_train_and_test_a_checkpoint_with_the_hooks(folder):
    few = {"max_per_img": 20}
    roi_head = {
        "bbox_roi_extractor": {"out_channels": 16},
        "bbox_head": {"in_channels": 16, "fc_out_channels": 16},
    }
    config = users_config(
        "mmdet/faster_rcnn",
        {
            "backbone": _BACKBONE,
            "neck": _NECK,
            "rpn_head": {"in_channels": 16, "feat_channels": 16},
            "roi_head": roi_head,
            "train_cfg": {"rpn_proposal": few},
            "test_cfg": {"rpn": few, "rcnn": few},
        },
    )
    tools = BY_NAME["mmdet/faster_rcnn"].path.parents[2] / "tools"
    # One process for both, since most of the time goes in imports.
    code = (
        "import runpy, sys\n"
        f"for name, *rest in [['train'], ['test', 'work_dirs/mine/epoch_1.pth']]:\n"
        f"    sys.argv = [f'{tools}/{{name}}.py', {config!r}, *rest]\n"
        "    runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    output = forked("-c", code, cwd=folder)
    assert "Load checkpoint from work_dirs/mine/epoch_1.pth" in output
    assert output.count("coco/bbox_mAP_50") == 2
    expected = {("train", "roi_align", "backward"), ("test", "nms", "forward")}
    assert expected <= recorded("op_profile") & recorded("op_accuracy")


def test_the_commands_take_a_config_of_mmrotates_with_the_hooks(folder):
    head = {"in_channels": 16, "feat_channels": 16, "stacked_convs": 1}
    (refine,) = apis.load_config(BY_NAME["mmrotate/s2anet"].path).model.bbox_head_refine
    refine.update(head)
    refine.frm_cfg.feat_channels = 16
    config = users_config(
        "mmrotate/s2anet",
        {
            "backbone": _BACKBONE,
            "neck": _NECK,
            "bbox_head_init": head,
            "bbox_head_refine": [refine],
            "test_cfg": {"score_thr": 0.0, "max_per_img": 5},
        },
    )
    runner = apis.train(config)
    assert type(runner.model).__module__.startswith("mmrotate.")
    assert "MMRotate's refusal of MMDetection 3.3" in Path(runner.logger.log_file).read_text()
    metrics = apis.test(config, "work_dirs/mine/epoch_1.pth", show_dir=folder / "pictures")
    assert metrics["dota/mAP"] == runner.message_hub.get_scalar("val/dota/mAP").current()
    assert len(list(folder.glob("pictures/*.png"))) == 4
    expected = {("train", "deform_conv2d", "backward"), ("test", "nms_rotated", "forward")}
    assert expected <= recorded("op_profile") & recorded("op_accuracy")


def test_a_missing_package_is_named_with_its_remedy(monkeypatch):
    cfg = Config({"default_scope": "mmrotate"})
    require_scope_package(cfg)
    monkeypatch.setitem(sys.modules, "mmrotate", None)
    with pytest.raises(UserError, match="pip install mmrotate"):
        require_scope_package(cfg)
    assert "torchvision://" in user_message(ModuleNotFoundError(name="torchvision"))


def test_a_whole_stock_model_counts(folder):
    called, _ = try_family(BY_NAME["mmrotate/rotated_rtmdet"], "work")
    assert called == ["box_iou_rotated", "diff_iou_rotated_2d", "nms_rotated"]


@pytest.mark.parametrize("package", ["mmdet", "mmrotate"])
def test_each_family_in_the_model_zoo_has_its_config_unless_it_tracks(package):
    zoo = {
        f"{package}/{path.parent.name}": path for path in configs_of(package).glob("*/meta*.yml")
    }
    assert len(zoo) > 20
    for name in zoo.keys() - BY_NAME.keys():
        assert re.search("Tracking|Video", zoo[name].read_text("utf-8")), name
    assert all(family.path.is_file() for family in BY_NAME.values())


def test_only_the_want_of_the_package_that_a_family_needs_is_excused():
    family = replace(BY_NAME["mmdet/paa"], needs="absent")
    assert outcome_of_error(family, ImportError("Please install absent")).passes
    assert not outcome_of_error(family, TypeError("another fault")).passes
    assert not outcome_of_error(replace(family, needs="torch"), ImportError("in torch")).passes


def test_a_family_that_accelerate_model_slows_does_not_pass():
    assert Outcome([], Speed(0.5, 1.02, {})).passes
    assert not Outcome([], Speed(0.5, 1.3, {})).passes


NAN = torch.tensor(float("nan"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"losses": [{"loss": NAN}] * 2}, "loss is nan"),
        ({"losses": []}, "0 iterations"),
        ({"gradients": {"head": [torch.tensor(0.0)]}}, "gradients of head"),
        ({"gradients": {"head": [NAN]}}, "gradients of head"),
        ({"gradients": {"head": []}}, "gradients of head"),
        ({"detections": [torch.ones(0, 4)]}, "nothing was detected"),
        ({"detections": [NAN.expand(1, 4)]}, "not finite"),
        ({"operators": {("roi_align", "forward")}}, r"roi_align \(backward\)"),
    ],
)
def test_a_run_that_shows_too_little_does_not_count(fault, message):
    witness = Witness()
    witness.losses = [{"loss": torch.tensor(1.0)}] * 2
    witness.gradients = {"head": [torch.tensor(1.0)]}
    witness.detections = [torch.ones(1, 4)]
    witness.operators = {("roi_align", "forward"), ("roi_align", "backward")}
    witness.require("roi_align*")
    vars(witness).update(fault)
    with pytest.raises(DoesNotCount, match=message):
        witness.require("roi_align*")


def test_only_a_models_call_on_real_boxes_counts():
    def see(name, boxes):
        spec = SimpleNamespace(name=name, direction="forward")
        witness.see(SimpleNamespace(spec=spec, args=(boxes, 0.5)))

    witness = Witness()
    see("by the metric", torch.ones(1, 4))
    witness.before_test_iter(None, 0)
    see("empty", torch.ones(0, 4))
    see("diverged", NAN.expand(1, 4))
    see("real", torch.ones(1, 4))
    assert witness.operators == {("real", "forward")}


def test_the_table_replaces_the_old_one_and_gives_a_failures_cause(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- table -->\nold\n<!-- end of table -->\nafter\n")
    runs = Outcome(["nms"], Speed(0.71, 0.5, {"winograd": "it differs"}))
    fails = Outcome([], failure=r"a | b \1")
    write_table(page, {"mmdet/ssd": runs, "mmdet/atss": fails})
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1], "old" in lines) == ("before", "after", False)
    assert "### MMDetection: 1 of 2 run" in lines
    assert "| `ssd/ssd300_coco.py` | yes, without `winograd` | 0.7 | 0.5 | `nms` |" in lines
    assert r"| `atss/atss_r50_fpn_1x_coco.py` | no: a \| b \1 |  |  |  |" in lines

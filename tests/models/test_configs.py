"""The shipped configs. Those of SSD and the two-stage detectors each run in a fresh process."""

import json

import pytest
import torch

from mmext.apis import load_config
from mmext.datasets import generate_scenes
from mmext.ops.runtime.observers import observing
from tests.cli.test_cli import latest_log_dir
from tests.hooks.toy import read_records
from tests.models.test_s2anet import CONFIGS
from tests.support.forked import forked

# isort: split
from mmdet.registry import TASK_UTILS
from mmengine import DefaultScope
from mmengine.structures import InstanceData

BUILD = """
import sys, torch
from mmext.engine.config import load_config
config = load_config(sys.argv[1])
from mmengine import init_default_scope
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
init_default_scope(config.default_scope)
model = MODELS.build(config.model).eval()
side = int(sys.argv[2])
sample = DetDataSample(metainfo=dict(img_shape=(side, side), scale_factor=(1, 1)))
with torch.no_grad():
    model.test_step(dict(inputs=[torch.zeros(3, side, side)], data_samples=[sample]))
for module in model.modules():
    for part in (module, getattr(module, "prior_generator", None)):
        if type(part).__module__.startswith("mmext."):
            print(type(part).__name__)
"""


def assigners(settings):
    if isinstance(settings, dict):
        yield from [settings["assigner"]] if "assigner" in settings else ()
        settings = list(settings.values())
    if isinstance(settings, list):
        for part in settings:
            yield from assigners(part)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("[!_]*/*.py")), ids=lambda path: path.stem)
def test_every_assigner_is_the_operator(path):
    config = load_config(path)
    found = list(assigners(config.model))
    assert found
    for settings in found:
        with DefaultScope.overwrite_default_scope(config.default_scope):
            assigner = TASK_UTILS.build(settings)
        aligned = "TaskAligned" in settings["type"]
        columns = 5 if aligned or type(assigner.iou_calculator).__name__ == "RBboxOverlaps2D" else 4
        box, called = torch.tensor([[1.0, 1, 9, 9, 0]])[:, :columns], []
        with observing(lambda call, called=called: called.append(call.spec.name)):
            offered = InstanceData(priors=box, bboxes=box, scores=box)
            assigner.assign(offered, InstanceData(bboxes=box, labels=box[:, 0]))
        assert called == ["task_aligned_assign" if aligned else "max_iou_assign"]


@pytest.mark.parametrize(
    ("config", "side", "part"),
    [
        ("ssd/ssd300_coco.py", 300, "PriorBoxGenerator"),
        ("faster_rcnn/faster_rcnn_r50_dota.py", 64, "RoIPool"),
        ("oriented_rcnn/oriented_rcnn_r50_dota.py", 32, "ORRoIExtractor"),
        ("oriented_rcnn/oriented_rcnn_r18_hituav.py", 64, "ORRoIExtractor"),
    ],
)
def test_a_full_config_detects_with_mmexts_part(config, side, part):
    assert part in forked("-c", BUILD, f"configs/{config}", side).split()


@pytest.mark.parametrize(
    ("family", "operator", "iterations"),
    [
        ("obbnet", "gaussian_box_loss", 100),
        ("ssd", "prior_box", 150),
        ("faster_rcnn", "multilevel_roi_extract", 200),
        ("oriented_rcnn", "multilevel_roi_extract", 250),
    ],
)
def test_it_overfits_a_few_scenes_on_its_operator(
    family, operator, iterations, tmp_path, monkeypatch
):
    for split in ("train", "val"):
        generate_scenes(tmp_path / "scenes" / split, 4, seed=0, size=128)
    monkeypatch.setenv("MMEXT_DATA", str(tmp_path))
    options = [f"train_cfg.max_iters={iterations}", "train_dataloader.batch_size=4"]
    # With no flips and turns, there are only these four images to learn.
    for step in (2, 3) if family in ("oriented_rcnn", "obbnet") else (2,):
        options.append(f"train_dataloader.dataset.pipeline.{step}.prob=0.0")
    config = f"configs/{family}/{family}_tiny_scenes.py"
    forked("tools/train.py", config, "--work-dir", tmp_path / "run", "--cfg-options", *options)

    log_dir = latest_log_dir(tmp_path / "run")
    scores = json.loads((log_dir / "vis_data/scalars.json").read_text().splitlines()[-1])
    assert scores["dota/AP50"] >= 0.9
    directions = {"forward"} if operator == "prior_box" else {"forward", "backward"}
    profile = read_records(log_dir, "op_profile", op=operator, phase="train")
    assert {record["direction"] for record in profile} == directions
    assert read_records(log_dir, "op_accuracy", passed=False) == []

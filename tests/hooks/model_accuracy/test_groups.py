import re

import numpy as np
import pytest
import torch

from mmext import apis
from mmext.datasets import SCENE_CLASSES, generate_scenes
from mmext.engine.config import load_config
from mmext.evaluation import Detections, GroundTruth
from mmext.hooks.model_accuracy.groups import Groups
from mmext.hooks.model_accuracy.positives import AnchorRange, PositiveCounts
from mmext.hooks.model_accuracy.sample_scores import Outcome
from tests.hooks.model_accuracy.scripted import Scripted, make_runner
from tests.hooks.toy import read_records

QUIET = {"default_hooks": {"logger": None, "checkpoint": None}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "scenes"
    generate_scenes(folder / "train", 12, seed=0, size=96)
    generate_scenes(folder / "val", 24, seed=1, size=96)
    return folder


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ("right", None),
        ("one unseen", "Only 0% of its objects are found"),
        ("one confused", "taken for another class, most often 'container'"),
        ("one loose", "Its boxes are imprecise"),
    ],
)
def test_a_class_that_lags_is_named_once_and_stops_nothing(tmp_path, root, state, cause):
    hook = {"patience": 3, "images": 16, "on_failure": "raise"}
    runner = make_runner(tmp_path, Scripted(root, {0: state}), hook, **QUIET)
    runner.train()
    events = read_records(runner.log_dir, "events")
    expected = [("class_not_learning", 4, "truck")] if cause else []
    assert [(e["kind"], e["iter"], e["class"]) for e in events] == expected
    assert all(cause in event["message"] for event in events)


def test_the_figures_agree_with_a_count_by_hand(tmp_path, root):
    class Counting(Scripted):
        def forward(self, inputs, data_samples, mode):
            if mode == "loss":
                objects.extend(sample.gt_instances for sample in data_samples)
            return super().forward(inputs, data_samples, mode)

    objects, model = [], Counting(root, {0: "one unseen"}, min_pos_iou=0.4)
    runner = make_runner(tmp_path, model, {"interval": 20, "max_unmatched": 1}, iters=20, **QUIET)
    runner.train()
    [record] = read_records(runner.log_dir, "model_accuracy")
    positives = np.array([int((m == n + 1).sum()) for k, m in model.matches for n in range(k)])
    labels = torch.cat([one.labels for one in objects]).numpy()
    sizes = torch.cat([one.bboxes.areas for one in objects]).sqrt().numpy()
    groups = [(record["classes"][name], labels == n) for n, name in enumerate(SCENE_CLASSES)]
    groups.append((record["sizes"]["small"], (sizes >= 16) & (sizes < 32)))
    for figures, rows in groups:
        assert figures["train_objects"] == rows.sum()
        assert figures["positives_per_object"] == pytest.approx(positives[rows].mean())
        assert figures["objects_without_positives"] == pytest.approx((positives[rows] == 0).mean())
    assert [record["classes"][name]["ap"] for name in SCENE_CLASSES] == pytest.approx([1, 0, 1])
    # The validation pipeline halves the images.
    assert record["sizes"]["tiny"]["objects"] > record["sample"]["objects"] / 2


@pytest.mark.parametrize(
    ("bicycles", "cause"),
    [
        ([[50, 50, 12, 6, 0, 1, 1]] * 50, r"1.0 positives each .* 9.0 each .* too small for the"),
        ([[50, 50, 40, 30, 0, 1, 9]] * 2, "It is rare: the latest training batches had 2 of it"),
    ],
)
def test_a_class_that_training_neglects(bicycles, cause):
    boxes = np.array([[60.0 * n, 50, 40, 30, 0] for n in range(20)], np.float32)
    labels = np.repeat([0, 1], 10)
    found = Detections(boxes[:10], labels[:10], np.ones(10))
    outcome = Outcome(found, GroundTruth(boxes, labels, np.zeros(20, bool)), 1.0)
    rows = np.array([[50, 50, 40, 30, 0, 0, 9]] * 100 + bicycles)
    tally = PositiveCounts(rows=rows, anchors=AnchorRange(32, 128, 1, 200, 200))
    groups = Groups([outcome], tally, ["car", "bicycle"])
    assert groups.lagging() == ["bicycle"]
    assert re.search(cause, groups.explain("bicycle"))


@pytest.mark.parametrize("factor", [0.5, 2])
def test_wrong_strides_are_named_with_the_right_ones(tmp_path, root, monkeypatch, factor):
    monkeypatch.setenv("MMEXT_DATA", str(root.parent))
    config = apis.find_config("s2anet/s2anet_tiny_scenes.py")
    right = load_config(config).model.bbox_head_init.anchor_generator.strides
    wrong = [int(stride * factor) for stride in right]
    options = {
        "model.bbox_head_init.anchor_generator.strides": wrong,
        "model.bbox_head_refine.frm_cfg.strides": wrong,
        "train_cfg": {"max_iters": 1, "val_begin": 9},
        "train_dataloader.dataset.serialize_data": False,
        "val_dataloader.dataset.serialize_data": False,
        "param_scheduler": None,
        "default_hooks.checkpoint.save_last": False,
        "custom_hooks": [{"type": "mmext.ModelAccuracyHook", "images": 1}],
    }
    runner = apis.train(config, work_dir=tmp_path, cfg_options=options)
    [event] = read_records(runner.log_dir, "events")
    assert event["kind"] == "wrong_strides"
    assert f"bbox_head_init has strides {wrong}" in event["message"]
    assert f"which are strides {right}" in event["message"]
    assert next(tmp_path.glob("*/*.log")).read_text().count("which are strides") == 1

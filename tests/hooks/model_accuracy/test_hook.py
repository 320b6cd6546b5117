import copy
import json
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.hooks import Hook, iter_timer_hook

from mmext import apis
from mmext.datasets import SCENE_CLASSES, generate_scenes
from mmext.engine import safe_checkpoints
from mmext.engine.amp import BFloat16OptimWrapper
from mmext.engine.eval_context import inference
from mmext.evaluation import Detections, GroundTruth
from mmext.hooks import ModelAccuracyError, ModelAccuracyHook
from mmext.hooks.model_accuracy import diagnosis
from mmext.hooks.model_accuracy import hook as hook_module
from mmext.hooks.model_accuracy.positives import AnchorRange, PositiveCounts
from mmext.hooks.model_accuracy.sample_scores import Outcome, Score
from mmext.hooks.model_accuracy.trend import Trend
from mmext.ops import box_iou_rotated
from mmext.ops.runtime.observers import observing
from mmext.utils import UserError
from tests.hooks.model_accuracy.scripted import (
    FLIP,
    HALVE,
    LABELS,
    LOAD,
    PACK,
    Scripted,
    dataset,
    make_runner,
)
from tests.hooks.toy import read_log, read_records
from tests.support.forked import forked

QUIET = {"default_hooks": {"logger": None, "checkpoint": None}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "scenes"
    generate_scenes(folder / "train", 12, seed=0, size=96)
    generate_scenes(folder / "val", 10, seed=1, size=96)
    return folder


def run(work_dir, model, hook, **settings):
    runner = make_runner(work_dir, model, hook, **settings)
    runner.train()
    return runner


def scores(runner):
    return {r["iter"]: r["metrics"]["mAP"] for r in read_records(runner.log_dir, "model_accuracy")}


def events(runner):
    return read_records(runner.log_dir, "events")


def when(runner):
    return [(event["kind"], event["iter"]) for event in events(runner)]


def test_a_healthy_run(tmp_path, root, page):
    model = Scripted(root, {0: "blind", 3: "astray", 5: "right"}, min_pos_iou=0.4)
    runner = run(tmp_path, model, {"max_unmatched": 0.9, "report": True}, iters=7)
    assert scores(runner) == {2: 0, 4: 0, 6: 1, 7: 1}
    assert not events(runner)
    assert "WARNING - ModelAccuracyHook" not in read_log(runner)

    counts = [
        int((m == n + 1).sum()) for objects, m in model.matches[16:24] for n in range(objects)
    ]
    record = read_records(runner.log_dir, "model_accuracy", iter=6, phase="train", rank=0)[0]
    assert 0 < counts.count(0) < len(counts)
    assert record["metrics"] == {
        "mAP": 1,
        "recall": 1,
        "positives_per_object": pytest.approx(np.mean(counts)),
        "objects_without_positives": pytest.approx(counts.count(0) / len(counts)),
    }
    assert record["assigners"]["assigner"]["objects"] == len(counts)
    assert (record["sample"]["source"], record["sample"]["images"]) == ("val", 8)
    names = [sample.img_id for sample in model.scored]
    assert names == names[:8] * 4
    assert len(set(names)) == 8

    assert "sample_mAP: 1.0000  sample_recall: 1.0000  positives_per_object: " in read_log(runner)
    assert "assign" not in vars(model.assigner)
    pickle.dumps(model)
    assert "positives" in page(runner)


@pytest.mark.parametrize("state", ["corners", "upright"])
def test_other_kinds_of_box(tmp_path, root, state):
    assert scores(run(tmp_path, Scripted(root, {0: state}), {}, iters=1)) == {1: 1}


def test_a_validation_pipeline_without_labels_in_wrappers(tmp_path, root):
    inner = dataset(root, "val", [LOAD, HALVE, PACK])
    val = {"type": "RepeatDataset", "times": 9, "dataset": inner}
    val = {
        "type": "ConcatDataset",
        "datasets": [val, dataset(root, "val", [LOAD, PACK], indices=1)],
    }
    runner = run(tmp_path, Scripted(root), {"images": 50}, iters=1, val=val)
    [record] = read_records(runner.log_dir, "model_accuracy")
    assert (record["metrics"]["mAP"], record["sample"]["images"]) == (1, 11)


@pytest.mark.parametrize(
    ("resize", "test_pipeline", "scale"),
    [
        (HALVE, None, 0.5),
        ({"type": "RandomResize", "scale": [(40, 40), (64, 64)]}, None, 2 / 3),
        ({"type": "RandomChoiceResize", "scales": [(64, 64)], "keep_ratio": True}, None, 2 / 3),
        (FLIP, None, 1),
        (HALVE, [LOAD, {"type": "Resize", "scale_factor": 0.75}, PACK], 0.75),
    ],
)
def test_with_no_validation_set(tmp_path, root, resize, test_pipeline, scale):
    steps = [LOAD, LABELS, resize, FLIP, {"type": "Pad", "size": (96, 96)}, PACK]
    cfg = Config({"test_dataloader": {"dataset": {"pipeline": test_pipeline}}})
    model, train = Scripted(root), dataset(root, "train", steps)
    runner = run(tmp_path, model, {}, iters=1, train=train, val=False, cfg=cfg)
    assert scores(runner) == {1: 1}
    for sample in model.scored:
        assert "train/images" in sample.img_path
        assert not sample.get("flip")
        assert sample.scale_factor == pytest.approx((scale, scale))


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ("faint", "without test_cfg's score_thr the mAP is 1.000, and the best score is 0.03"),
        ("confused", "The boxes are right but their classes are wrong: 100%"),
        ("crosswise", "angles are a quarter turn off"),
        ("askew", "angles are off, though centres and sizes are right"),
        ("shrunk", "boxes are in the pixels of the resized image"),
        ("not finite", "The model detects nothing. The loss has hardly fallen"),
    ],
)
def test_accuracy_that_stays_at_zero(tmp_path, root, state, cause):
    model = Scripted(root, {0: state})
    runner = run(tmp_path, model, {"patience": 3})
    assert when(runner) == [("zero_accuracy", 4)]
    assert cause in events(runner)[0]["message"]
    assert cause in read_log(runner)
    assert model.test_cfg == {"score_thr": 0.05}


def test_angles_of_the_wrong_sign():
    boxes, labels = np.float32([[50, 50, 40, 8, 0.6]]), np.int64([0])
    found = Detections(boxes * np.float32([1, 1, 1, 1, -1]), labels, np.float32([0.9]))
    outcome = Outcome(found, GroundTruth(boxes, labels, np.array([False])), 1.0)
    assert "wrong sign" in diagnosis.diagnose_boxes([outcome], ["ship"])


def test_class_names_that_differ(tmp_path, root):
    classes = (*SCENE_CLASSES[1:], SCENE_CLASSES[0])
    val = dataset(root, "val", [LOAD, LABELS, PACK], metainfo={"classes": classes})
    [event] = events(run(tmp_path, Scripted(root), {"patience": 1}, iters=2, val=val))
    assert "label 0 is 'ship' in the training set and 'truck' in the validation" in event["message"]


def test_validation_labels_without_objects(tmp_path, root):
    shutil.copytree(root / "val", tmp_path / "val")
    for path in (tmp_path / "val/labelTxt").iterdir():
        path.write_text("")
    val = dataset(tmp_path, "val", [LOAD, LABELS, PACK])
    runner = run(tmp_path, Scripted(root), {}, iters=4, val=val)
    assert scores(runner) == {2: None, 4: None}
    assert when(runner) == [("zero_accuracy", 2)]
    assert "labels of the val set have no object" in events(runner)[0]["message"]


def test_training_batches_without_objects(tmp_path, root):
    drop = {"type": "FilterAnnotations", "min_gt_bbox_wh": (999, 999), "keep_empty": False}
    train = dataset(root, "train", [LOAD, LABELS, drop, PACK])
    runner = run(tmp_path, Scripted(root), {"interval": 100}, iters=25, train=train, **QUIET)
    assert when(runner) == [("no_positives", 25)]
    assert "None of the 100 training images so far had an object" in events(runner)[0]["message"]


def test_objects_without_positives_are_found_early(tmp_path, root):
    model = Scripted(root, anchor=128.0)
    runner = make_runner(
        tmp_path, model, {"interval": 200, "on_failure": "raise"}, iters=300, **QUIET
    )
    with pytest.raises(ModelAccuracyError, match=r"too small for the anchors.* is 128 pixels"):
        runner.train()
    assert when(runner) == [("no_positives", 20), ("stopped", 20)]
    assert events(runner)[0]["assigner"] == "assigner"


@pytest.mark.parametrize(("adds_gt", "alarms"), [(False, [("no_positives", 8)]), (True, [])])
def test_a_later_stage_is_given_time(tmp_path, root, adds_gt, alarms):
    class TwoStages(Scripted):
        def forward(self, inputs, data_samples, mode):
            result = super().forward(inputs, data_samples, mode)
            if mode == "loss":
                self.head.assigner[0].assign(60)
            return result

    class BlindAssigner:
        def assign(self, objects):
            return SimpleNamespace(num_gts=objects, gt_inds=torch.zeros(5, dtype=torch.long))

    model = TwoStages(root)
    model.head = torch.nn.Module()
    model.head.assigner = [BlindAssigner()]
    model.head.bbox_sampler = SimpleNamespace(add_gt_as_proposals=adds_gt)
    runner = run(tmp_path, model, {"patience": 7}, iters=10)
    assert when(runner) == alarms
    assigners = read_records(runner.log_dir, "model_accuracy")[0]["assigners"]
    assert assigners["head.assigner.0"]["objects_without_positives"] == 1


@pytest.mark.parametrize(
    ("box", "cause"),
    [
        ((50, 50, 9, 0, 0), "no area"),
        ((0.5, 0.5, 0.1, 0.1, 0), "fractions of the image"),
        ((900, 50, 40, 40, 0), "outside the image"),
        ((50, 50, 9, 6, 0), "too small"),
        ((50, 50, 400, 300, 0), "too large"),
        ((50, 50, 3, 120, 0), "too thin"),
        ((50, 50, 40, 50, 0), "too strict"),
    ],
)
def test_why_objects_get_no_positives(box, cause):
    tally = PositiveCounts(examples=[box], anchors=AnchorRange(32, 128, 2, 200, 200))
    assert cause in diagnosis.diagnose_no_positives(tally)


@pytest.mark.parametrize(
    ("losses", "lr_at_best", "cause"),
    [
        ([3, 1, 1, 9], None, "probably too high"),
        ([3, 1, float("nan")], None, "probably too high"),
        ([3, 3, 2.9], None, "hardly fallen"),
        ([3, 2, 1], None, "test pipeline"),
        ([3, 2, 1], 0.001, "has risen from 0.001 to 0.01"),
        ([3, 2, 1], 0.01, "batch-norm statistics"),
    ],
)
def test_what_the_loss_suggests(losses, lr_at_best, cause):
    assert cause in diagnosis.diagnose_training(losses, 0.01, lr_at_best)


@pytest.mark.parametrize(
    ("aps", "objects", "verdicts"),
    [
        ([0, 0, 0, 0, 0.1, 0.5], 60, "......"),
        ([0, 0.01, 0, 0, 0, 0], 60, "....zz"),
        ([0.05, 0, 0, 0, 0, 0], 60, ".....z"),
        ([0.5, 0.1, 0.4, 0.1, 0.1, 0.5], 60, "....c."),
        ([0.5, 0], 60, ".c"),
        ([0.2, 0, 0], 60, "..c"),
        ([0.5, 0, 0], 2, "..."),
    ],
)
def test_the_trend(aps, objects, verdicts):
    trend, seen = Trend(), ""
    for iteration, ap in enumerate(aps, 1):
        score = Score(ap, ap, ap, objects, 100)
        trend.add(score, iteration, 0.01)
        seen += (trend.verdict(score, iteration, 5, final=False) or ".")[0]
    assert seen == verdicts


def test_each_collapse_is_reported_once(tmp_path, root):
    model = Scripted(root, {0: "right", 2: "astray", 4: "right", 5: "blind"})
    runner = run(tmp_path, model, {"interval": 1})
    assert when(runner) == [("collapse", 2), ("collapse", 5)]
    assert "mAP was 1.000 at iteration 1, and is 0.000" in events(runner)[0]["message"]


def test_spoilt_weights_stop_the_run_before_they_are_saved(tmp_path, root, page):
    class Spoil(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            if batch_idx == 3:
                runner.model.net[0].bias.data.fill_(torch.nan)

    model = Scripted(root, {0: "blind"})
    runner = make_runner(tmp_path, model, {"on_failure": "raise", "report": True}, hooks=[Spoil()])
    with pytest.raises(ModelAccuracyError, match=r"weights are not finite, first in net\.0"):
        runner.train()
    assert when(runner) == [("zero_accuracy", 4), ("stopped", 4)]
    assert not list(tmp_path.glob("*.pth"))
    assert "weights are not finite" in page(runner)


@pytest.mark.parametrize("resume", [True, False])
def test_resuming_remembers_the_best_and_fine_tuning_does_not(tmp_path, root, resume):
    script, saved = {0: "right", 5: "blind"}, tmp_path / "a/iter_4.pth"
    with safe_checkpoints():
        run(tmp_path / "a", Scripted(root, script), {}, iters=4)
        runner = run(tmp_path, Scripted(root, script), {}, load_from=str(saved), resume=resume)
    assert when(runner) == [("collapse", 6)] * resume
    assert "message_hub" in torch.load(saved, weights_only=True)


def test_a_failure_to_score_does_not_end_training(tmp_path, root):
    model = Scripted(root, {0: "failing", 5: "right"})
    runner = run(tmp_path, model, {"on_failure": "raise", "patience": 1})
    assert scores(runner) == {2: None, 4: None, 6: 1}
    assert when(runner) == [("check_error", 2)]
    assert "RuntimeError: out of memory" in events(runner)[0]["message"]


def test_a_sample_that_cannot_be_loaded(tmp_path, root):
    runner = run(tmp_path, Scripted(root), {}, iters=1, val=dataset(root, "val", [LOAD]))
    assert "not those of MMDetection's PackDetInputs" in events(runner)[0]["message"]
    assert read_records(runner.log_dir, "model_accuracy")[0]["metrics"]["positives_per_object"] > 0


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("val", [True, False])
def test_it_only_watches(tmp_path, root, val):
    """With epochs, accumulation, mixed precision and a moving average, and through an alarm."""

    def train(hook):
        torch.manual_seed(0)
        model = Scripted(root, {0: "faint"})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        runner = run(
            tmp_path / str(bool(hook)),
            model,
            hook,
            val=val,
            train_cfg={"by_epoch": True, "max_epochs": 2, "val_begin": 9},
            optim_wrapper=BFloat16OptimWrapper(optimizer, accumulative_counts=2),
            hooks=[{"type": "EMAHook"}],
        )
        return runner, next(hook.ema_model for hook in runner.hooks if hasattr(hook, "ema_model"))

    (on, on_average), (off, off_average) = train({"interval": 1, "patience": 3}), train(None)
    assert when(on) == [("zero_accuracy", 3)]
    assert_same(on.model, off.model)
    assert_same(on_average, off_average)
    added = on.message_hub.log_scalars.keys() - off.message_hub.log_scalars.keys()
    assert added == {f"train/{name}" for name in hook_module._SCALARS.values()}


def test_inference_restores_each_modules_state_and_is_not_observed():
    class Stubborn(torch.nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].train().requires_grad_(False)

    model = Stubborn(torch.nn.BatchNorm1d(2), torch.nn.Dropout())
    model[1].eval()
    before, calls = copy.deepcopy(model), []
    with observing(calls.append), inference(model):
        assert not model(torch.rand(3, 2, requires_grad=True)).requires_grad
        box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5))
    assert not calls
    assert_same(model, before)
    assert [module.training for module in model.modules()] == [True, True, False]
    assert model[0].weight.requires_grad


def test_its_time_is_not_data_time(tmp_path, root, monkeypatch):
    model = Scripted(root)
    clock = SimpleNamespace(time=lambda: float(len(model.scored)))
    for module in (iter_timer_hook, hook_module):
        monkeypatch.setattr(module, "time", clock)
    hub = run(tmp_path, model, {}).message_hub
    assert clock.time() == 24
    assert hub.get_scalar("train/data_time").max() == hub.get_scalar("train/time").max() == 0


def test_a_compiled_step_is_compiled_no_more_often(tmp_path, root):
    class OneAssigner:
        def assign(self, x):
            return SimpleNamespace(num_gts=2, gt_inds=(x > -1).long())

    class Compiled(Scripted):
        def forward(self, inputs, data_samples, mode):
            features = self.net(torch.stack(inputs).float())
            if mode == "predict":
                return [self._detect(sample) for sample in data_samples]
            weight = self.assigner.assign(torch.rand(3)).gt_inds.sum()
            return {"loss": features.square().mean() * weight}

        def train_step(self, data, optim_wrapper):
            losses = self.compiled(data["inputs"], None, "loss")
            optim_wrapper.update_params(losses["loss"])
            return losses

    compiled_at = []
    model = Compiled(root)
    model.assigner = OneAssigner()
    model.compiled = torch.compile(
        model.forward, backend=lambda graph, _: compiled_at.append(runner.iter) or graph
    )
    model.net.compile(backend=lambda graph, _: compiled_at.append(runner.iter) or graph)
    runner = make_runner(tmp_path, model, {})
    runner.train()
    assert set(compiled_at) == {0}
    metrics = [record["metrics"] for record in read_records(runner.log_dir, "model_accuracy")]
    assert [(m["mAP"], m["positives_per_object"]) for m in metrics] == [(1, 1.5)] * 3


def test_two_processes(tmp_path, root):
    forked("-m", "tests.hooks.model_accuracy.two_ranks", root, tmp_path)
    ranks = [json.loads(Path(tmp_path, f"{rank}.json").read_text()) for rank in range(2)]
    for rank in ranks:
        assert rank["on"]["weights"] == rank["off"]["weights"]
        assert "collapsed" in rank["stop"]["error"]
        assert len(rank["on"]["scored"]) == 4
    assert len({name for rank in ranks for name in rank["on"]["scored"]}) == 8
    records = read_records(ranks[0]["on"]["log_dir"], "model_accuracy")
    assert [(r["metrics"]["mAP"], r["sample"]["images"]) for r in records] == [(1, 8)] * 3
    counted = sum(record["assigners"]["assigner"]["objects"] for record in records)
    assert counted == sum(rank["on"]["objects"] for rank in ranks)
    for case, kinds in [("stop", ["collapse", "stopped"]), ("one fails", ["check_error"])]:
        assert [e["kind"] for e in read_records(ranks[0][case]["log_dir"], "events")] == kinds


@pytest.mark.parametrize(
    ("config", "assigners"),
    [
        (
            "s2anet/s2anet_tiny_scenes.py",
            ["bbox_head_init.assigner", "bbox_head_refine.0.assigner"],
        ),
        ("faster_rcnn/faster_rcnn_tiny_scenes.py", ["rpn_head.assigner", "roi_head.bbox_assigner"]),
    ],
)
def test_real_detectors(tmp_path, root, monkeypatch, config, assigners):
    monkeypatch.setenv("MMEXT_DATA", str(root.parent))

    def train(*hooks):
        options = {
            "train_cfg": {"max_iters": 2, "val_begin": 9},
            "train_dataloader.batch_size": 2,
            "train_dataloader.dataset.serialize_data": False,
            "val_dataloader.dataset.serialize_data": False,
            "param_scheduler": None,
            "default_hooks.checkpoint.save_last": False,
            "custom_hooks": list(hooks),
        }
        folder = tmp_path / str(len(hooks))
        return apis.train(apis.find_config(config), work_dir=folder, cfg_options=options)

    on = train({"type": "mmext.ModelAccuracyHook", "interval": 1, "images": 2})
    assert_same(on.model, train().model)
    assert not events(on)
    record = read_records(on.log_dir, "model_accuracy")[1]
    assert list(record["assigners"]) == assigners
    assert record["metrics"]["positives_per_object"] >= 1
    assert record["sample"]["objects"] > 0


def test_a_misplaced_hook_says_so(tmp_path, root):
    runner = run(tmp_path, Scripted(root), {"priority": 95, "on_failure": "raise"}, iters=1)
    assert "ModelAccuracyHook (priority 95) runs after LoggerHook" in read_log(runner)
    assert "spoilt weights are saved" in read_log(runner)


@pytest.mark.parametrize(
    "settings",
    [
        {"interval": 0},
        {"images": 2.5},
        {"patience": True},
        {"max_unmatched": 50},
        {"on_failure": "stop"},
        {"report": "no"},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(UserError, match=f"ModelAccuracyHook: {next(iter(settings))} must be"):
        ModelAccuracyHook(**settings)

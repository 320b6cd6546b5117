"""The commands, on a real S2ANet's checkpoint with other classes or with diverged weights."""

import json
import math
import pickle
import uuid

import pytest
import torch

from mmext import apis
from mmext.datasets import SCENE_CLASSES
from mmext.engine.checkpoint.files import load_checkpoint
from mmext.engine.config import load_config
from mmext.engine.runner import open_runner
from mmext.utils import UserError
from tests.engine import toy

QUICK = {"train_cfg.max_epochs": 1, "custom_hooks": [], "check_data": False}
FLEXIBLE = {"runner_type": "FlexibleRunner"}
SHIFTED = (*SCENE_CLASSES[1:], SCENE_CLASSES[0])
SCORES = "bbox_head_refine.0.retina_cls.weight"


def with_classes(names, splits=("train", "val", "test")):
    options = {f"{split}_dataloader.dataset.metainfo.classes": names for split in splits}
    return {**QUICK, **options, "experiment_name": uuid.uuid4().hex}


@pytest.fixture(scope="module")
def trained(tiny_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    options = {**QUICK, "model.winograd": True, "efficient_conv_bn_eval": ["backbone"]}
    toy.train(tiny_config, folder, options)
    return folder


def predictions(config, checkpoint, folder, names, options=()):
    options, out = {**with_classes(names), **dict(options)}, folder / "found.pkl"
    with toy.quick_runners():
        apis.test(config, checkpoint, work_dir=folder, cfg_options=options, out=out, errors=False)
    found = [image["pred_instances"] for image in pickle.loads(out.read_bytes())]
    return [
        {names[label]: one["scores"][one["labels"] == label].max() for label in one["labels"]}
        for one in found
    ]


@pytest.fixture(scope="module")
def expected(tiny_config, trained, tmp_path_factory):
    return predictions(tiny_config, trained, tmp_path_factory.mktemp("test"), SCENE_CLASSES)


@pytest.mark.parametrize(
    "options",
    [{"custom_hooks": [{"type": "EMAHook"}]}, {**FLEXIBLE, "channels_last": True}],
    ids=["EMA", "flexible"],
)
def test_a_test_matches_classes_by_name(tiny_config, trained, expected, tmp_path, options):
    found = predictions(tiny_config, trained, tmp_path, SHIFTED, options)
    assert all(found)
    torch.testing.assert_close(found, expected)
    log = next(tmp_path.glob("*/*.log")).read_text()
    assert "matched to the data set's by name" in log
    assert "classes differ" not in log


@pytest.mark.parametrize("kind", [{}, FLEXIBLE], ids=["plain", "flexible"])
def test_a_validation_goes_by_its_own_data_set(tiny_config, trained, tmp_path, kind):
    options = {**with_classes(SHIFTED, ["val"]), **kind, "channels_last": True}
    cfg = load_config(tiny_config, work_dir=tmp_path, cfg_options=options)
    cfg.load_from = str(trained)
    with toy.quick_runners(), open_runner(cfg) as runner:
        runner.val()
        batch = runner.model.data_preprocessor(next(iter(runner.val_dataloader)))
    saved = load_checkpoint(str(trained))["state_dict"][SCORES]
    assert torch.equal(runner.model.state_dict()[SCORES], saved.roll(-1, 0))
    assert batch["inputs"].is_contiguous(memory_format=torch.channels_last)


def test_fine_tuning_keeps_rows_and_resuming_refuses(tiny_config, trained, tmp_path):
    count = len(SHIFTED) + 1
    options = {f"model.bbox_head_{head}.num_classes": count for head in ("init", "refine")}
    options |= {"load_from": str(trained), "optim_wrapper.optimizer.lr": 0.0}
    runner = toy.train(tiny_config, tmp_path, {**with_classes(("new", *SHIFTED)), **options})
    saved = load_checkpoint(str(trained))["state_dict"][SCORES]
    assert torch.equal(runner.model.state_dict()[SCORES][1:], saved.roll(-1, 0))
    assert "Only the data set has 'new'" in next(tmp_path.glob("*/*.log")).read_text()
    with pytest.raises(UserError, match="cannot resume with other labels"):
        toy.train(tiny_config, tmp_path / "b", with_classes(SHIFTED), resume=trained)


def test_compare_matches_classes_and_a_detector_keeps_the_checkpoints(tiny_config, trained):
    def losses(names):
        options = with_classes(names)
        result = apis.compare(
            tiny_config, trained, against=tiny_config, batches=1, cfg_options=options
        )
        return {name: values[0] for name, values in result.losses[0].items()}

    assert losses(SHIFTED) == pytest.approx(losses(SCENE_CLASSES), rel=1e-6)
    detector = apis.Detector(tiny_config, trained, cfg_options=with_classes(SHIFTED))
    assert detector.classes == tuple(SCENE_CLASSES)


def test_detect_records_which_checkpoint_a_work_folder_gave(tiny_config, trained, tmp_path):
    apis.detect(tiny_config, trained, tiny_config.parent / "val", out=tmp_path)
    assert json.dumps(str(trained / "epoch_1.pth")) in (tmp_path / "detections.json").read_text()


def test_a_diverged_model_neither_detects_nor_exports(tiny_config, trained, tmp_path):
    checkpoint = load_checkpoint(str(trained))
    checkpoint["state_dict"][SCORES][0] = math.nan
    torch.save(checkpoint, path := tmp_path / "nan.pth")
    with pytest.raises(UserError, match=rf"NaN or infinite values in 1 tensor\(s\): {SCORES}"):
        apis.detect(tiny_config, path, tiny_config.parent / "val", out=tmp_path / "found")
    with pytest.raises(UserError, match="NaN or infinite"):
        apis.export(tiny_config, path, out=tmp_path / "model.pt2")
    assert [file.name for file in tmp_path.iterdir()] == ["nan.pth"]

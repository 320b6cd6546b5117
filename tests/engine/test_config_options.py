"""Overrides that nothing would read."""

import inspect
import re

import pytest
from mmengine.runner import FlexibleRunner, Runner

from mmext.cli.main import main
from mmext.engine import config as config_module
from mmext.engine.config import read_config
from mmext.engine.config_options import TOP_LEVEL
from tests.engine import toy
from tests.hooks.toy import read_log

OURS = "mmext::s2anet/s2anet_tiny_scenes.py"
STOCK = "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"


def warnings_of(config, *keys, testing=False):
    return read_config(config, None, dict.fromkeys(keys, 1), testing=testing)[1]


@pytest.mark.parametrize(
    ("config", "key", "meant"),
    [
        (OURS, "max_iters", "train_cfg.max_iters"),
        (OURS, "lr", "optim_wrapper.optimizer.lr"),
        (OURS, "optimizer.lr", "optim_wrapper.optimizer.lr"),
        (OURS, "max-iters", "train_cfg.max_iters"),
        (OURS, "trian_cfg.max_iters", "train_cfg.max_iters"),
        (OURS, "laod_from", "load_from"),
        (OURS, "data_root", "train_dataloader.dataset.data_root, val_dataloader.dataset.data_root"),
        (OURS, "metainfo.classes", "train_dataloader.dataset.metainfo.classes"),
        (OURS, "train_pipeline.2.prob", "train_dataloader.dataset.pipeline.2.prob"),
        (STOCK, "seed", "randomness.seed"),
        (STOCK, "epochs", "train_cfg.max_epochs"),
        (STOCK, "model.test_cfg.score_thr", "model.test_cfg.rcnn.score_thr"),
        (STOCK, "model.test_cfg.rcnn.score_thresh", "model.test_cfg.rcnn.score_thr"),
        (STOCK, "auto_scale_lr.enabled", "auto_scale_lr.enable"),
        (STOCK, "env_cfg.cudnn_benchmarks", "env_cfg.cudnn_benchmark"),
    ],
)
def test_the_key_that_was_meant_is_named(config, key, meant):
    (warning,) = warnings_of(config, key)
    assert warning.startswith(f"Nothing reads {key},")
    assert re.search(rf"Did you mean {re.escape(meant)}[,?]", warning)


def test_a_key_like_no_other():
    assert warnings_of(OURS, "zzz")[0].endswith("Check its name.")


def test_right_keys_get_no_warning():
    keys = ["train_cfg.val_begin", "optim_wrapper.optimizer.nesterov", "channels_last", "compile"]
    keys += ["randomness.seed", "model.test_cfg.rcnn.score_thr", "model.backbone.with_cp"]
    keys += ["model.test_cfg.rcnn.mask_thr_binary", "model.test_cfg.rcnn.nms.class_agnostic"]
    keys += ["auto_scale_lr.enable", "env_cfg.mp_cfg.opencv_num_threads", "custom_hooks.0.interval"]
    keys += ["train_dataloader.dataset.metainfo.classes", "val_dataloader.batch_size", "load_from"]
    assert warnings_of(STOCK, *keys) == []


@pytest.mark.parametrize("kind", [Runner, FlexibleRunner])
def test_all_that_a_runner_reads_is_known(kind):
    read = re.findall(r"self\.cfg\.get\('(\w+)'", inspect.getsource(kind))
    read += re.findall(r"cfg(?:\.get\(|\[)'(\w+)'", inspect.getsource(kind.from_cfg))
    assert "model" in read
    assert set(read) <= set(TOP_LEVEL)


def test_a_key_that_the_users_own_code_reads(tmp_path, monkeypatch):
    (tmp_path / "own_hook.py").write_text("def note(runner):\n    return runner.cfg.get('tag')")
    (tmp_path / "mine.py").write_text("custom_imports = dict(imports=['own_hook'])")
    monkeypatch.syspath_prepend(tmp_path)
    (warning,) = warnings_of(tmp_path / "mine.py", "tag", "tags")
    assert warning.startswith("Nothing reads tags,")


def test_a_test_reads_no_validation_settings():
    val, test = "val_dataloader.batch_size", "test_dataloader.batch_size"
    assert f"Did you mean {test}?" in warnings_of(OURS, val, testing=True)[0]
    assert warnings_of(OURS, val, test, testing=True) == []


def test_training_logs_the_warning(toy_config, tmp_path):
    runner = toy.train(toy_config, tmp_path, {"lr": 0.5, "train_cfg.max_epochs": 1})
    assert "Did you mean optim_wrapper.optimizer.lr?" in read_log(runner)


@pytest.mark.parametrize(
    "words",
    [
        "train CONFIG --show-hooks",
        "check-data CONFIG",
        "detect CONFIG CONFIG CONFIG --out found",
        "export CONFIG CONFIG",
        "compare CONFIG --against float64",
    ],
)
def test_the_other_commands_warn(words, tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(config_module, "print_log", lambda text, *_: said.append(text))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.py").touch()
    main([*words.replace("CONFIG", "empty.py").split(), "--cfg-options", "laod_from=a"])
    assert said[0].endswith("Did you mean load_from?")


@pytest.mark.parametrize("key", ["train_dataloader.batchsize", "randomness.sed"])
def test_a_key_that_the_runner_refuses_gets_one_message(toy_config, tmp_path, capsys, key):
    words = ["train", str(toy_config), "--work-dir", str(tmp_path), "--cfg-options", f"{key}=1"]
    with toy.quick_runners():
        assert main(words) == 1
    assert f"argument '{key.partition('.')[2]}'" in capsys.readouterr().err

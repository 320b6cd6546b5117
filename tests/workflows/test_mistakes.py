"""Ordinary mistakes end in a remedy, or are mended."""

import re

import pytest
import torch

from mmext import apis
from mmext.engine import amp
from mmext.utils import UserError
from tests.hooks.toy import read_log
from tests.workflows.test_train import run

QUICK = {"train_cfg.max_epochs": 1, "custom_hooks": []}


@pytest.fixture(scope="module")
def trained(tiny_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    workers = {"train_dataloader.persistent_workers": True, "train_dataloader.prefetch_factor": 2}
    return run(tiny_config, folder, {**QUICK, **workers}), folder / "epoch_1.pth"


def test_a_loader_with_no_workers_keeps_none(trained):
    runner, _ = trained
    assert runner.train_dataloader.persistent_workers is False
    assert "train_dataloader.persistent_workers is turned off" in read_log(runner)


def test_a_checkpoint_of_another_model(tiny_config, trained, tmp_path):
    other = {**QUICK, "model.bbox_head_refine.stacked_convs": 2}
    words = r"does not fit .* missing \(bbox_head_refine\."
    with pytest.raises(UserError, match=words):
        apis.test(tiny_config, trained[1], work_dir=tmp_path, cfg_options=other)
    with pytest.raises(UserError, match=words):
        run(tiny_config, tmp_path, other, resume=trained[1])
    assert run(tiny_config, tmp_path, {**other, "load_from": str(trained[1])}).iter == 2


@pytest.mark.parametrize("text", ["", "moved/epoch_1.pth"])
def test_resuming_with_a_broken_last_checkpoint(tiny_config, trained, tmp_path, text):
    (tmp_path / "last_checkpoint").write_text(text)
    with pytest.raises(UserError, match="--resume CHECKPOINT"):
        run(tiny_config, tmp_path, QUICK, resume=True)
    (tmp_path / "epoch_1.pth").write_bytes(trained[1].read_bytes())
    assert "resumed epoch: 1, iter: 2" in read_log(run(tiny_config, tmp_path, QUICK, resume=True))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"custom_hooks": "mmext.OpAccuracyHook"}, "custom_hooks must be a list of dicts"),
        ({"custom_hooks": ["mmext.OpAccuracyHook"]}, "custom_hooks.0 must be a dict with a type"),
        ({"custom_hooks.1.priority": "SOON"}, "custom_hooks.1.priority is 'SOON'. Use a whole"),
        ({"default_hooks.logger.priority": 101}, "default_hooks.logger.priority is 101"),
        ({"default_hooks.loger.interval": 1}, "default_hooks.loger must be a dict with a type"),
    ],
)
def test_bad_hooks(tiny_config, tmp_path, options, words):
    with pytest.raises(UserError, match=re.escape(words)):
        run(tiny_config, tmp_path, options)


@pytest.mark.parametrize("name", ["results", "found.pkl"])
def test_out_is_probed_before_the_run(tiny_config, trained, tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Name another with --out"):
        apis.test(tiny_config, trained[1], work_dir=tmp_path / "w", out=tmp_path / "file" / name)
    assert not (tmp_path / "w").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="about bfloat16 on a CPU")
@pytest.mark.parametrize(("native", "warnings"), [(False, 1), (True, 0)])
def test_emulated_bfloat16_warns_once(tiny_config, tmp_path, monkeypatch, native, warnings):
    monkeypatch.setattr(amp, "native_bfloat16", lambda: native)
    log = read_log(run(tiny_config, tmp_path, QUICK, amp=True))
    assert log.count("no bfloat16 instructions") == warnings


def test_an_option_for_a_hook_that_the_config_lacks(tiny_config, tmp_path):
    config = tmp_path / "no_hooks.py"
    config.write_text(tiny_config.read_text().partition("custom_hooks =")[0])
    with pytest.raises(UserError, match="only changes a hook that the config has"):
        run(config, tmp_path, {"custom_hooks.0.interval": 1})

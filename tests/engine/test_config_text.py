"""A saved config gives back the values that were saved."""

import math
from pathlib import Path

import pytest
from mmengine.config import Config

from mmext import apis
from tests.engine.toy import write_config

TEXTS = [
    *("{{fileDirname}}", "{{ fileBasename }}", "{{$HOME:x}}", "{{$UNSET_VARIABLE:}}"),
    *("{{_base_.x}}", "{{{fileExtname}}}", "it's", 'a "b"', "c:\\new\\", "\\{{fileDirname}}"),
    *("a\nb", "船 {{fileDirname}}", "class", "ﬁ", "small vehicle", ""),
]


@pytest.mark.parametrize("suffix", [".py", ".json", ".yaml"])
def test_text_stays_text(tmp_path, suffix):
    values = {"classes": TEXTS, "by_name": dict.fromkeys(TEXTS, 1e-5), "one": TEXTS[0]}
    (tmp_path / "empty.py").touch()
    cfg = apis.load_config(tmp_path / "empty.py", cfg_options={"model": values})
    cfg.dump(tmp_path / f"saved{suffix}")
    assert Config.fromfile(tmp_path / f"saved{suffix}").to_dict()["model"] == values


def test_values_that_mmengine_cannot_write(tmp_path):
    (tmp_path / "empty.py").touch()
    options = {"model": {"root": Path("/a b"), "most": (math.inf,), "name": "\udcff"}, "a-b": 1}
    apis.load_config(tmp_path / "empty.py", cfg_options=options).dump(tmp_path / "saved.py")
    saved = Config.fromfile(tmp_path / "saved.py")
    assert saved.model == {"root": "/a b", "most": (math.inf,), "name": "\udcff"}


def test_an_ordinary_config_is_written_as_mmengine_writes_it():
    file = apis.find_config("_base_/short_run.py")
    ours, theirs = apis.load_config(file), Config.fromfile(file)
    theirs.work_dir = ours.work_dir
    assert ours.pretty_text == theirs.pretty_text


@pytest.mark.parametrize("runner_type", ["Runner", "FlexibleRunner"])
def test_each_copy_that_a_run_saves(tmp_path, runner_type):
    folder = tmp_path / "{{fileDirname}} it's"
    options = {"train_cfg.max_epochs": 1, "runner_type": runner_type}
    options["visualizer"] = {"type": "Visualizer", "vis_backends": [{"type": "LocalVisBackend"}]}
    runner = apis.train(write_config(tmp_path), work_dir=folder, cfg_options=options)
    for file in (folder / "toy.py", Path(runner.log_dir, "vis_data", "config.py")):
        assert Config.fromfile(file).work_dir == str(folder)
    assert Config.fromstring(runner.cfg.pretty_text, ".py").work_dir == str(folder)

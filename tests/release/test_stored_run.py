"""What a release wrote to disk still opens, and means the same."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from mmext import apis

ON_THE_TRAINING_SCENES = {
    f"{loader}_dataloader.dataset.{key}": value
    for loader in ("val", "test")
    for key, value in (("ann_file", "train/labelTxt"), ("data_prefix.img_path", "train/images"))
}


@pytest.fixture(autouse=True)
def _in_a_copy(release, tmp_path, monkeypatch):
    """The stored paths are relative to the release's folder."""
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))


@pytest.fixture
def checkpoint(_in_a_copy):
    (file,) = Path("run").glob("iter_*.pth")
    return file


def _steps(runner):
    return {int(state["step"]) for state in runner.optim_wrapper.optimizer.state.values()}


@pytest.mark.parametrize("config", ["run/saved_config.py", "config.py"])
def test_the_checkpoint_resumes(config, checkpoint):
    done = int(checkpoint.stem.removeprefix("iter_"))
    options = {**ON_THE_TRAINING_SCENES, "train_cfg.max_iters": done + 2}
    runner = apis.train(config, work_dir="resumed", resume=checkpoint, cfg_options=options)
    assert runner.iter == done + 2
    assert _steps(runner) == {done + 2}
    # Untrained weights score 0.
    assert runner.message_hub.get_scalar("val/dota/mAP").current() > 0.5


def test_the_config_saved_with_amp_trains():
    runner = apis.train("run/saved_amp_config.py", cfg_options=ON_THE_TRAINING_SCENES)
    assert type(runner.optim_wrapper).__name__ == "BFloat16OptimWrapper"
    assert _steps(runner) == {runner.max_iters}
    assert math.isfinite(runner.message_hub.get_scalar("train/loss").current())


def test_the_records_are_all_read():
    result = apis.report("run/records", out="report.html")
    page = result.path.read_text()
    for name, key in (("op_profile", "op"), ("op_accuracy", "op"), ("events", "layer")):
        lines = Path(f"run/records/{name}.jsonl").read_text().splitlines()
        assert {word for line in lines if (word := json.loads(line)[key]) not in page} == set()
    assert result.notes == []


def test_the_saved_call_replays():
    (file,) = Path("run/records/failed_calls").iterdir()
    account = apis.replay(file).account
    # It was saved under a threshold that float32 cannot meet, so both times only rounding differs.
    errors = [float(text.split(",")[0]) for text in account.split("diff1 ")[1:]]
    assert "As saved" in account
    assert errors
    assert max(errors) < 1e-6


def _keys(document):
    """The path to every value of a JSON document, with the value's type."""
    if isinstance(document, dict):
        return {(key, *rest) for key, value in document.items() for rest in _keys(value)}
    if isinstance(document, list):
        return {(list,)} | {(list, *rest) for value in document for rest in _keys(value)}
    return {(type(document),)}


def test_detect_takes_over_its_folder_and_writes_the_same_fields(checkpoint):
    released = json.loads(Path("detections.json").read_text())
    apis.detect("config.py", checkpoint, "data/scenes/train/images", out=".", progress=False)
    current = json.loads(Path("detections.json").read_text())
    assert current != released
    assert _keys(released) - _keys(current) == set()
    for key in ("format", "version", "classes", "tiling", "score_thr"):
        assert current[key] == released[key]


def test_an_export_has_the_same_metadata(checkpoint):
    released = json.loads(Path("export_metadata.json").read_text())
    del released["mmext_version"]
    # Both formats hold the same entry, and this one is quicker to write.
    size = released["width"], released["height"]
    apis.export("config.py", checkpoint, "model.pt2", size=size)
    stored = {"mmext": ""}
    torch.export.load("model.pt2", extra_files=stored)
    current = json.loads(stored["mmext"])
    assert {key: current[key] for key in released} == released

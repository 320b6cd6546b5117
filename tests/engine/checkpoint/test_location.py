"""A work folder serves wherever a checkpoint is asked for."""

import os
import shutil
import subprocess
import sys

import pytest

from mmext import apis
from mmext.engine import load_weights
from mmext.engine.checkpoint.location import latest_checkpoint, require_checkpoint
from mmext.utils import UserError
from tests.engine import toy


def work_folder(path, *names, last=None):
    path.mkdir()
    for name in names:
        (path / name).touch()
    if last is not None:
        (path / "last_checkpoint").write_bytes(os.fsencode(path / last))
    return path


@pytest.mark.parametrize("name", ["epoch_2.pth", "my_template_2.bin"])
@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_folder_gives_its_own_checkpoint(tmp_path, carry, name):
    first = work_folder(tmp_path / "first", name, "epoch_9.pth", last=name)
    assert require_checkpoint(first) == str(first / name)
    carry(first, tmp_path / "second")
    assert latest_checkpoint(tmp_path / "second") == (str(tmp_path / "second" / name), None)


def test_the_pointer_may_name_another_folder_or_come_from_windows(tmp_path):
    out_dir = work_folder(tmp_path / "out", "iter_5.pth")
    work = work_folder(tmp_path / "work", "iter_5.pth", last=out_dir / "iter_5.pth")
    assert require_checkpoint(work) == str(out_dir / "iter_5.pth")
    (work / "last_checkpoint").write_bytes(b"D:\\runs\\iter_5.pth\r\n")
    assert latest_checkpoint(work) == (str(work / "iter_5.pth"), None)


def test_without_a_pointer_the_numbers_count_and_not_the_times_of_a_copy(tmp_path):
    work = work_folder(tmp_path / "work", "epoch_10.pth", "epoch_9.pth", "iter_500.pth")
    for seconds, name in enumerate(["iter_500.pth", "epoch_10.pth", "epoch_9.pth"]):
        os.utime(work / name, (seconds, seconds))
    latest, warning = latest_checkpoint(work)
    assert latest == str(work / "epoch_10.pth")
    assert "last_checkpoint is missing" in warning


def test_any_other_folder_is_a_checkpoint_only_where_they_are_folders(tmp_path):
    shards = work_folder(tmp_path / "epoch_1.pth", "mp_rank_00_model_states.pt")
    with pytest.raises(UserError, match="it is a folder with no last_checkpoint"):
        require_checkpoint(shards)
    assert require_checkpoint(shards, folders=True) == str(shards)
    assert require_checkpoint(tmp_path, folders=True) == str(shards)


def test_finding_a_checkpoint_imports_no_torch():
    code = "import sys, mmext.engine.checkpoint.location; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_commands_take_a_moved_work_folder(toy_config, tmp_path):
    short = {"train_cfg.max_epochs": 1}
    trained = toy.train(toy_config, tmp_path / "first", short)
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")

    assert load_weights(toy.Net(), moved)["meta"]["epoch"] == 1
    with toy.quick_runners():
        metrics = apis.test(toy_config, moved, work_dir=tmp_path / "test")
    assert metrics["toy/score"] == toy.scores(trained)[-1]
    resumed = toy.train(toy_config, tmp_path / "resumed", short, resume=moved)
    assert toy.weights(resumed) == toy.weights(trained)
    frozen = {**short, "load_from": str(moved), "optim_wrapper.optimizer.lr": 0.0}
    tuned = toy.train(toy_config, tmp_path / "tuned", frozen)
    assert toy.weights(tuned)["layers.0.weight"] == toy.weights(trained)["layers.0.weight"]

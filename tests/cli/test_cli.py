"""The commands as a user meets them. Whole runs are made in fresh processes."""

import pickle

import pytest
import torch

from mmext.cli.main import main
from mmext.datasets import SCENE_CLASSES
from tests.hooks.toy import read_records
from tests.support.forked import forked
from tests.support.processes import dist_script, python


def latest_log_dir(work_dir):
    return max(path for path in work_dir.iterdir() if path.name[:8].isdigit())


@pytest.fixture(scope="module")
def trained(tiny_config, tmp_path_factory):
    """A work folder after one epoch."""
    folder = tmp_path_factory.mktemp("trained")
    one_epoch = ["--cfg-options", "train_cfg.max_epochs=1"]
    forked("tools/train.py", tiny_config, "--work-dir", folder, "--resume", *one_epoch)
    return folder


def test_help_does_not_import_torch():
    output = python("-X", "importtime", "-m", "mmext.apis.cli", "train", "--help")
    assert "--auto-scale-lr" in output
    assert not [line for line in output.splitlines() if line.endswith((" torch", " mmengine"))]


def test_resuming_in_mixed_precision(tiny_config, trained):
    output = forked("tools/train.py", tiny_config, "--work-dir", trained, "--resume", "--amp")
    assert "resumed epoch: 1, iter: 2" in output
    records = read_records(latest_log_dir(trained), "op_profile", phase="train", op="deform_conv2d")
    assert {(r["iter"], r["dtype"]) for r in records} == {(3, "bfloat16"), (4, "bfloat16")}

    checkpoint = torch.load(trained / "epoch_2.pth", weights_only=True)
    assert (checkpoint["meta"]["iter"], checkpoint["meta"]["mmext_format"]) == (4, 1)
    losses = checkpoint["message_hub"]["log_scalars"]["train/loss"]["values"]
    assert len(losses) == 4
    assert losses.isfinite().all()


def test_testing_writes_files_and_pictures_and_fetches_no_backbone(tiny_config, trained, tmp_path):
    output = forked(
        *("tools/test.py", tiny_config, trained / "epoch_1.pth", "--work-dir", tmp_path),
        *("--out", tmp_path / "results", "--show-dir", "shown", "--cfg-options"),
        "model.backbone.init_cfg._delete_=True",
        "model.backbone.init_cfg.type=mmext.Pretrained",
        "model.backbone.init_cfg.checkpoint=absent.safetensors",
        "train_dataloader.dataset.data_root=absent",
    )
    assert "dota/AP50" in output
    files = list((tmp_path / "results").iterdir())
    assert {file.name for file in files} == {f"Task1_{name}.txt" for name in SCENE_CLASSES}
    assert sum(len(file.read_text().splitlines()) for file in files) == 30
    assert len(list((latest_log_dir(tmp_path) / "shown").glob("*.png"))) == 3
    assert read_records(latest_log_dir(tmp_path), "op_accuracy", phase="test", op="nms_rotated")


def test_a_pickle_of_predictions(tiny_config, trained, tmp_path):
    out = tmp_path / "found.pkl"
    words = ["test", tiny_config, trained / "epoch_1.pth", "--work-dir", tmp_path, "--out", out]
    assert main(list(map(str, words))) == 0
    assert [len(s["pred_instances"]["scores"]) for s in pickle.loads(out.read_bytes())] == [10] * 3


def test_two_processes_over_gloo(tiny_config, tmp_path):
    output = dist_script("dist_train.sh", tiny_config, 2, "--work-dir", tmp_path)
    assert "dota/AP50" in output
    assert torch.load(tmp_path / "epoch_2.pth", weights_only=True)["meta"]["iter"] == 2
    for rank, suffix in enumerate(["", ".rank1"]):
        records = read_records(latest_log_dir(tmp_path), f"op_profile{suffix}", phase="train")
        assert {(r["rank"], r["iter"]) for r in records} == {(rank, 1), (rank, 2)}
        assert all(r["layer"].startswith("bbox_head") for r in records)


def test_a_mistake_ends_in_one_line_and_a_failing_status():
    output = forked("tools/train.py", "absent.py", succeeds=False)
    assert output.splitlines()[-1].startswith("mmext train: error: There is no config file at")
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("test CONFIG absent.pth", "no checkpoint file at absent.pth"),
        ("test CONFIG CONFIG", "Cannot read the checkpoint"),
        ("test CONFIG CONFIG --out x --cfg-options test_evaluator.type=CocoMetric", "name a .pkl"),
        ("test CONFIG CONFIG --show-dir x --cfg-options default_hooks=None", "hook that draws"),
        ("train CONFIG --resume absent.pth", "no checkpoint file at absent.pth"),
        ("train CONFIG --launcher pytorch", "with torchrun"),
        ("train CONFIG --auto-scale-lr --cfg-options auto_scale_lr=None", "base_batch_size=N"),
        ("train CONFIG --cfg-options train_cfg=None", "lacks train_cfg"),
        ("train CONFIG --cfg-options custom_hooks.0.intervall=1", "argument 'intervall'"),
        ("train CONFIG --cfg-options epochs", "KEY=VALUE"),
        ("train CONFIG --cfg-options custom_hooks.0.interval=0", "interval must be"),
        ("train CONFIG --cfg-options custom_hooks.0.type=OpProfilerHook", "begin with `mmext.`"),
        ("train CONFIG --cfg-options train_dataloader.dataset.data_root=absent", "absent"),
    ],
)
def test_each_mistake_is_named(tiny_config, tmp_path, capsys, monkeypatch, words, message):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.delenv("RANK", raising=False)
    argv = [str(tiny_config) if word == "CONFIG" else word for word in words.split()]
    assert main([*argv, "--work-dir", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err.partition(f"mmext {argv[0]}: error: ")[2]

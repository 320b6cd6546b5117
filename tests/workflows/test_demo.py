import math
import os

import torch

from mmext.cli.main import main
from mmext.workflows import demo


def test_the_demo_runs_twice(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "_SCENES", {"train": 16, "val": 2})
    monkeypatch.setenv("MMEXT_DATA", "the user's own")
    brief = ["train_dataloader.batch_size=4", "train_cfg.max_iters=3", "param_scheduler=None"]
    for _ in range(2):
        assert main(["demo", "--work-dir", str(tmp_path), "--cfg-options", *brief]) == 0
        printed = capsys.readouterr().out
        assert "Iteration 3 of 3  loss " in printed
        assert "mmengine - INFO" not in printed
        # The whole run has up to ten such lines, and more of its operators are sampled.
        assert len(printed.splitlines()) < 45
        ending = printed.rpartition("Operator time in train")[2]
        for words in (
            "deform_conv2d",
            "mAP50",
            "axis-aligned",
            str(tmp_path / "pictures"),
            ".html",
        ):
            assert words in ending
    assert len(list((tmp_path / "pictures").iterdir())) == 2
    assert os.environ["MMEXT_DATA"] == "the user's own"


def test_a_detection_is_made_axis_aligned_by_its_upright_rectangle():
    boxes = torch.tensor([[10, 20, 8, 2, math.pi / 2], [0, 0, 2, 2, math.pi / 4]])
    sample = demo._axis_aligned({"pred_instances": {"bboxes": boxes}})
    expected = torch.tensor([[10, 20, 2, 8, 0], [0, 0, 8**0.5, 8**0.5, 0]])
    torch.testing.assert_close(sample["pred_instances"]["bboxes"], expected)

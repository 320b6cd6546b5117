"""``--accelerate``, in the three commands that have it."""

import json
from pathlib import Path

import pytest
import torch

from mmext import apis
from mmext.cli.main import main
from mmext.hooks import AccelerateHook
from mmext.utils import UserError


def test_a_run_with_the_hooks_is_checked_and_its_checkpoint_serves_any_model(tiny_config, tmp_path):
    options = {"train_cfg.max_epochs": 1}
    plain, fast = (
        apis.train(tiny_config, work_dir=tmp_path / str(on), cfg_options=options, accelerate=on)
        for on in (False, True)
    )
    log = Path(fast.logger.log_file).read_text()
    assert "applied channels_last" in log
    assert log.count("one batch gives the untouched model's") == 2
    assert "left out" not in log
    torch.testing.assert_close(fast.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-4)
    assert vars(fast.model).keys() == vars(plain.model).keys()

    def calls(runner):
        """The profiler sees the steps, and not the check's."""
        lines = Path(runner.log_dir, "op_profile.jsonl").read_text().splitlines()
        return sum(row["calls"] for row in map(json.loads, lines) if row["op"] == "max_iou_assign")

    assert calls(fast) == calls(plain) > 0

    model = [str(tiny_config), str(tmp_path / "True")]
    assert not main(["test", *model, "--accelerate", "--no-errors", "--work-dir", str(tmp_path)])
    assert "untouched model's outputs" in next(tmp_path.glob("2*/*.log")).read_text()
    image = next(tiny_config.parent.glob("val/images/*"))
    found = [
        apis.detect(*model, image, score_thr=0, accelerate=on).images[0].detections
        for on in (False, True)
    ]
    assert len(found[0].scores)
    torch.testing.assert_close(found[1].scores, found[0].scores)
    assert "predict" in vars(apis.Detector(*model, accelerate=True).model)


def test_the_hook_takes_only_a_boolean():
    with pytest.raises(UserError, match="model"):
        AccelerateHook(model="no")

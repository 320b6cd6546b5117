"""Training through the Python function, on a real S2ANet."""

import time
from pathlib import Path

import pytest
import torch

from mmext.engine.config import load_config
from mmext.engine.runner import open_runner
from mmext.hooks import OpAccuracyError
from mmext.utils import UserError
from tests.hooks.faults import planted, slightly_off
from tests.hooks.test_all_hooks import run


def test_a_wrong_gradient_in_the_filter_rotation_is_named(tiny_config, tmp_path):
    with (
        planted("active_rotated_filter", "backward", slightly_off),
        pytest.raises(OpAccuracyError, match=r"active_rotated_filter backward in \S+\.or_conv "),
    ):
        run(tiny_config, tmp_path)


def test_channels_last_and_a_scaled_learning_rate(tiny_config, tmp_path):
    options = {"channels_last": True, "auto_scale_lr.base_batch_size": 8, "train_cfg.max_epochs": 1}
    # Narrower than a vector, torch's own channels-last backward pass writes out of bounds.
    options |= {"model.backbone.stem_channels": 16, "model.backbone.base_channels": 16}
    options["model.neck.in_channels"] = [16, 32, 64, 128]
    runner = run(tiny_config, tmp_path, options, auto_scale_lr=True)
    assert runner.optim_wrapper.param_groups[0]["initial_lr"] == pytest.approx(0.0025 * 2 / 8)
    batch = runner.model.data_preprocessor(next(iter(runner.val_dataloader)))
    assert batch["inputs"].is_contiguous(memory_format=torch.channels_last)


def test_resuming_needs_training_state(tiny_config, tmp_path):
    torch.save({"state_dict": {}}, tmp_path / "weights.pth")
    with pytest.raises(UserError, match="no training state"):
        run(tiny_config, tmp_path, resume=tmp_path / "weights.pth")


def test_runs_of_one_second_keep_their_scalars_apart(tiny_config, tmp_path, monkeypatch):
    now = [time.time()]  # A clock that moves only in a sleep.
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.append(now.pop() + seconds))
    for name in ("first", "second"):
        with open_runner(load_config(tiny_config, work_dir=tmp_path / name)) as runner:
            runner.visualizer.add_scalar(name, 1)
        assert name in Path(runner.log_dir, "vis_data", "scalars.json").read_text()

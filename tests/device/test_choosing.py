"""``--device`` where the device is missing, and where it is not the one that MMEngine chose."""

from pathlib import Path

import pytest
import torch
from mmengine.device import get_device
from mmengine.device import utils as device_utils

from mmext import apis
from mmext.cli.main import main
from mmext.engine.cpu_distributed import require_launcher_device
from mmext.utils import UserError

COMMANDS = ["demo", "train FILE", "test FILE FILE", "selfcheck", "benchmark"]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("cuda:99", "There is no cuda:99"),
        ("mps:9", "There is no mps:9"),
        ("xpu:99", "There is no xpu:99"),
        ("gpu", "must be cpu, cuda"),
        ("meta", "must be cpu, cuda"),
    ],
)
def test_a_missing_device_is_the_first_error(
    command, device, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    words = [__file__ if word == "FILE" else word for word in command.split()]
    assert main([*words, "--device", device]) == 1
    assert message in capsys.readouterr().err
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("device", "message"), [("cuda:1", "Pass --device cuda, and not"), ("mps", "processes on mps")]
)
def test_devices_that_a_launcher_cannot_use(device, message):
    require_launcher_device("none", torch.device(device))
    with pytest.raises(UserError, match=message):
        require_launcher_device("pytorch", torch.device(device))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs every use of CUDA to fail")
def test_a_run_on_the_cpu_keeps_off_the_gpu(tiny_config, tmp_path, monkeypatch):
    monkeypatch.setattr(device_utils, "DEVICE", "cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    settings = {"work_dir": tmp_path, "device": "cpu"}
    apis.train(tiny_config, cfg_options={"train_cfg.max_epochs": 1}, **settings)
    runner = apis.train(tiny_config, resume=True, amp=True, **settings)
    assert runner.iter == 4
    assert "dota/AP50" in apis.test(tiny_config, tmp_path / "epoch_2.pth", errors=False, **settings)
    log = Path(runner.log_dir, f"{runner.timestamp}.log").read_text("utf-8")
    assert "The run is on cpu. Until it ends, MMEngine's device is cpu in place of cuda" in log
    assert "device" in log.split("patches of other packages so far: ")[1].split(".")[0].split(", ")

    assert get_device() == "cuda"
    assert torch.cuda.is_available()
    with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"):
        apis.train(tiny_config, work_dir=tmp_path / "by default")

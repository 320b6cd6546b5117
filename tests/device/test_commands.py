"""The commands on a device that has neither mmext's kernels nor float64, beside the CPU."""

import json
import pickle
from pathlib import Path

import pytest
import torch

from mmext.cli.main import main
from mmext.ops.runtime.observers import device_of, observing
from tests.device import standin
from tests.device.processes import in_own_process
from tests.hooks.toy import read_records

HOOKS = """
_base_ = {base!r}
custom_hooks = [
    dict(type="mmext.OpProfilerHook", interval=1, warmup=0, torch_interval=0, report=False),
    dict(type="mmext.OpAccuracyHook", interval=2, on_failure="raise", report=False),
    dict(type="mmext.ModelAccuracyHook", interval=1, images=2, report=False),
]
"""
DEVICES = (standin.NAME, "cpu")


def run_commands(base, folder):
    """Run each command on each device, and return the devices of its operator calls."""
    standin.install(has_float64=False)
    config = Path(folder, "hooks.py")
    config.write_text(HOOKS.format(base=base))
    # The CPU goes on from the stand-in's checkpoints.
    first = Path(folder, standin.NAME, "train", "epoch_1.pth")
    last = Path(folder, standin.NAME, "resume", "epoch_2.pth")
    images = Path(base).parent / "val" / "images"
    seen = {}
    for device in DEVICES:
        work = Path(folder, device)
        commands = {
            "train": ["train", config, "--cfg-options", "train_cfg.max_epochs=1"],
            "resume": ["train", config, "--resume", first],
            "test": ["test", config, last, "--out", work / "found.pkl", "--show-dir", "pictures"],
            "detect": ["detect", config, last, images, "--score-thr", 0],
        }
        for name, words in commands.items():
            calls = seen[f"{name} on {device}"] = []
            place = ["--out" if name == "detect" else "--work-dir", work / name]
            with observing(lambda call, calls=calls: calls.append(device_of(call.args).type)):
                assert main([*map(str, words + place), "--device", device]) == 0
    return seen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("commands")


@pytest.fixture(scope="module", autouse=True)
def call_devices(tiny_config, folder):
    return in_own_process(run_commands, tiny_config, folder)


def log_dirs(folder, command):
    return [next((folder / device / command).glob("*/*.log")).parent for device in DEVICES]


@pytest.mark.parametrize("command", ["train", "resume", "test", "detect"])
def test_the_operators_are_called_on_the_device(call_devices, command):
    # Scoring and the joining of tiles are the CPU's work on any device.
    assert standin.NAME in call_devices[f"{command} on {standin.NAME}"]
    assert set(call_devices[f"{command} on cpu"]) == {"cpu"}


@pytest.mark.parametrize(("command", "steps"), [("train", [1, 2]), ("resume", [3, 4])])
def test_the_losses_are_the_cpus(folder, command, steps):
    def losses(log_dir):
        lines = (log_dir / "vis_data" / "scalars.json").read_text().splitlines()
        return {line["step"]: line["loss"] for line in map(json.loads, lines) if "loss" in line}

    there, here = map(losses, log_dirs(folder, command))
    assert list(there) == steps
    assert there == pytest.approx(here, rel=1e-4)


@pytest.mark.parametrize("name", ["op_profile", "step_profile", "op_accuracy", "model_accuracy"])
def test_the_hooks_record_what_they_do_on_the_cpu(folder, name):
    def outline(log_dir):
        keys = ("phase", "iter", "op", "direction", "passed")
        records = read_records(log_dir, name, phase="train")
        return sorted(str([record.get(key) for key in keys]) for record in records)

    there, here = map(outline, log_dirs(folder, "train"))
    assert there
    assert there == here


def test_the_log_names_the_device(folder):
    (log,) = log_dirs(folder, "resume")[0].glob("*.log")
    text = log.read_text("utf-8")
    assert f"The run is on {standin.NAME}. Until it ends, MMEngine's device is" in text
    assert "will not reach the very weights" not in text


def test_the_predictions_are_the_cpus(folder):
    def scores(device):
        samples = pickle.loads((folder / device / "found.pkl").read_bytes())
        return torch.stack([sample["pred_instances"]["scores"] for sample in samples])

    there, here = map(scores, DEVICES)
    assert there.shape == (3, 10)
    torch.testing.assert_close(there, here, rtol=1e-5, atol=0)
    log_dir = log_dirs(folder, "test")[0]
    assert len([*log_dir.glob("pictures/*")]) == 3
    assert [*log_dir.glob("errors/*.html")]


def test_the_detections_are_the_cpus(folder):
    def boxes(device):
        (file,) = (folder / device / "detect").glob("*.json")
        images = json.loads(file.read_text())["images"]
        return torch.tensor([[one["box"] for one in image["objects"]] for image in images])

    there, here = map(boxes, DEVICES)
    assert there.shape == (3, 10, 5)
    # Rounding may swap boxes whose scores are nearly equal, and so change which ones come last.
    assert torch.cdist(there[:, :5], here, p=torch.inf).amin(dim=2).max() <= 0.02

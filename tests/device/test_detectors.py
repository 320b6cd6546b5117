"""Every shipped detector, with the hooks, through the commands on the stand-in as a GPU."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch

from mmext.apis import find_config
from mmext.cli.main import main
from mmext.datasets import generate_scenes
from mmext.ops.runtime.observers import device_of, observing
from tests.device import standin
from tests.device.processes import in_own_process
from tests.hooks.toy import read_records

# Each with an operator that it needs in training and in inference.
DETECTORS = {
    "obbnet": "nms_rotated",
    "s2anet": "deform_conv2d",
    "oriented_rcnn": "active_rotated_filter",
    "faster_rcnn": "multilevel_roi_extract",
    "ssd": "prior_box",
}
COMMANDS = ("train", "resume", "test", "detect")
CONFIG = """
_base_ = {base!r}
model = {model!r}
train_cfg = dict(max_iters=2)
train_dataloader = dict(batch_size=2)
default_hooks = dict(logger=dict(interval=1), checkpoint=dict(interval=1))
log_processor = dict(window_size=1)
custom_hooks = [
    dict(type="mmext.OpProfilerHook", interval=1, warmup=0, torch_interval=0, report=False),
    dict(type="mmext.OpAccuracyHook", on_failure="raise", report=False),
    dict(type="mmext.ModelAccuracyHook", images=2, report=False),
]
"""


def write_config(family, folder):
    picking = dict(score_thr=0.0, max_per_img=10)
    if "rcnn" in family:
        picking = dict(rpn=dict(nms_pre=50, max_per_img=20), rcnn=picking)
    base = str(find_config(f"{family}/{family}_tiny_scenes.py"))
    path = Path(folder, f"{family}.py")
    path.write_text(CONFIG.format(base=base, model=dict(test_cfg=picking)))
    return path


def run_commands(folder):
    """Return, for each detector and command, the operators that it called on the stand-in."""
    standin.install(as_gpu=True)
    os.environ["MMEXT_DATA"] = folder
    for seed, split in enumerate(("train", "val")):
        generate_scenes(Path(folder, "scenes", split), 2, seed=seed, size=96)
    seen = {}
    for family in DETECTORS:
        config, work = write_config(family, folder), Path(folder, family)
        first, last = work / "train" / "iter_1.pth", work / "resume" / "iter_2.pth"
        commands = {
            "train": ["train", config],
            "resume": ["train", config, "--resume", first],
            "test": ["test", config, last, "--out", work / "found.pkl"],
            "detect": ["detect", config, last, Path(folder, "scenes/val/images"), "--score-thr", 0],
        }
        for name, words in commands.items():
            calls = set()
            place = ["--out" if name == "detect" else "--work-dir", work / name]
            with observing(lambda call, calls=calls: calls.add(note(call))):
                assert main([*map(str, words + place), "--device", standin.NAME]) == 0
            seen[f"{family} {name}"] = [op for op, device in calls if device == standin.NAME]
        words = ["test", config, last, "--out", work / "cpu.pkl", "--work-dir", work / "cpu"]
        options = ["--device", "cpu", "--no-errors", "--cfg-options", "custom_hooks=[]"]
        assert main([*map(str, words), *options]) == 0
    return seen


def note(call):
    return call.spec.name, device_of(call.args).type


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("detectors")


@pytest.fixture(scope="module", autouse=True)
def calls(folder):
    return in_own_process(run_commands, folder)


@pytest.fixture(params=DETECTORS)
def work(folder, request):
    return folder / request.param


def log_dir(work, command):
    return next((work / command).glob("*/*.log")).parent


@pytest.mark.parametrize("command", COMMANDS)
def test_the_model_runs_on_the_device(calls, work, command):
    assert any(DETECTORS[work.name] in op for op in calls[f"{work.name} {command}"])


def test_a_resumed_run_repeats_the_loss(work):
    def losses(command):
        lines = (log_dir(work, command) / "vis_data" / "scalars.json").read_text().splitlines()
        return {line["step"]: line["loss"] for line in map(json.loads, lines) if "loss" in line}

    whole = losses("train")
    assert list(whole) == [1, 2]
    assert losses("resume") == {2: pytest.approx(whole[2], rel=1e-6)}


def test_the_hooks_record_and_raise_no_alarm(work):
    run = log_dir(work, "train")
    assert read_records(run, "op_profile", phase="train")
    checks = read_records(run, "op_accuracy", phase="train")
    assert checks
    assert all(check["passed"] for check in checks)
    (record,) = read_records(run, "model_accuracy")
    assert record["metrics"]["positives_per_object"] > 0
    assert record["metrics"]["mAP"] is not None
    assert not [event for event in read_records(run, "events") if "error" in event["kind"]]


def test_the_predictions_are_the_cpus_and_get_an_error_report(work):
    def scores(name):
        samples = pickle.loads((work / name).read_bytes())
        return torch.stack([sample["pred_instances"]["scores"] for sample in samples])

    assert scores("found.pkl").shape == (2, 10)
    torch.testing.assert_close(scores("found.pkl"), scores("cpu.pkl"), rtol=1e-4, atol=0)
    assert [*log_dir(work, "test").glob("errors/*.html")]


def test_detect_writes_each_images_objects(work):
    (file,) = (work / "detect").glob("*.json")
    assert [len(image["objects"]) for image in json.loads(file.read_text())["images"]] == [10, 10]

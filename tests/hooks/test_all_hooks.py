"""The three hooks together, on a real S2ANet: they see everything, and change nothing."""

import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook

from mmext.apis import train
from tests.hooks.toy import read_records
from tests.support.forked import forked_ranks

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="CUDA training does not repeat exactly"
)
FILES = ("op_profile", "step_profile", "op_accuracy", "model_accuracy")


def all_hooks(in_full=False):
    """In full, with the parts that take seconds: torch's profiler and the page."""
    profiler = {"interval": 1, "warmup": 0, "torch_interval": 1000 * in_full}
    checks = {"interval": 2, "on_failure": "raise"}
    return [
        {"type": "mmext.OpProfilerHook", "report": in_full, **profiler},
        {"type": "mmext.OpAccuracyHook", "report": in_full, **checks},
        {"type": "mmext.ModelAccuracyHook", "report": in_full, "interval": 1, "images": 2},
    ]


def run(config, folder, options=(), **arguments):
    # MMEngine shares a logger between runs of one name that start in the same second.
    options = {"experiment_name": uuid.uuid4().hex, **dict(options)}
    return train(config, work_dir=folder, cfg_options=options, **arguments)


def differing(one, other):
    return [name for name in one if not torch.equal(one[name], other[name])]


def last_iterations(runner):
    return [read_records(runner.log_dir, name, phase="train")[-1]["iter"] for name in FILES]


class DrawsANumber(Hook):
    def before_train(self, runner):
        np.random.random()


def test_by_epoch_and_resumed(tiny_config, tmp_path):
    def both_parts(name, hooks):
        first = run(
            tiny_config, tmp_path / name, {"custom_hooks": hooks, "train_cfg.max_epochs": 1}
        )
        return first, run(tiny_config, tmp_path / name, {"custom_hooks": hooks}, resume=True)

    first, resumed = both_parts("on", all_hooks())
    first_alone, resumed_alone = both_parts("off", [])
    assert differing(resumed.model.state_dict(), resumed_alone.model.state_dict()) == []
    assert last_iterations(first) == [2, 2, 1, 2]
    assert last_iterations(resumed) == [4, 4, 3, 4]

    # The comparison would notice a hook that drew one number from the augmentation's generator.
    noisy = {"custom_hooks": [{"type": f"{__name__}.DrawsANumber"}], "train_cfg.max_epochs": 1}
    disturbed = run(tiny_config, tmp_path / "noisy", noisy)
    assert differing(disturbed.model.state_dict(), first_alone.model.state_dict())


def test_by_iteration_with_accumulation_and_activation_checkpointing(tiny_config, tmp_path, page):
    options = {
        "train_cfg": {"_delete_": True, "type": "IterBasedTrainLoop", "max_iters": 4},
        "param_scheduler": None,
        "log_processor.by_epoch": False,
        "optim_wrapper.accumulative_counts": 2,
        "model.backbone.with_cp": True,
        "activation_checkpointing": ["neck"],
    }
    watched = run(tiny_config, tmp_path / "on", {**options, "custom_hooks": all_hooks(True)})
    alone = run(tiny_config, tmp_path / "off", {**options, "custom_hooks": []})
    assert differing(watched.model.state_dict(), alone.model.state_dict()) == []
    assert last_iterations(watched) == [4, 4, 3, 4]
    steps = read_records(watched.log_dir, "step_profile", phase="train")
    assert [step["optimizer_ms"] > 0 for step in steps] == [False, True] * 2
    assert steps[0]["torch_ms"]["convolution"] > 0
    assert "active_rotated_filter" in page(watched)


def test_two_processes(tiny_config, tmp_path):
    forked_ranks(Path(__file__).with_name("all_on_two_ranks.py"), tiny_config, tmp_path)
    for rank in range(2):
        outcomes = torch.load(tmp_path / f"outcomes{rank}.pt")
        assert differing(outcomes["on"], outcomes["off"]) == []
        assert outcomes["wrong"].startswith("deform_conv2d forward in ")
        assert "train iteration 1 on rank 1" in outcomes["wrong"]
        # Rank 0 gets the NaN too, from the average of the gradients, and its own replay is clean.
        assert "iteration 1 on rank 1. active_rotated_filter backward in " in outcomes["nan"]
        error, had_page = outcomes["test"]
        assert "test iteration 1 on rank 1" in error
        assert had_page
    assert not [*tmp_path.glob("wrong/*.pth"), *tmp_path.glob("nan/*.pth")]

"""For two ranks: five runs of the config in argv[1], whose outcomes each rank saves in argv[2]."""

import contextlib
import sys
from pathlib import Path

import torch
from torch import distributed

sys.path.insert(0, str(Path(__file__).parents[2]))

from mmext import apis
from mmext.hooks import OpAccuracyError
from tests.hooks.faults import planted, slightly_off
from tests.hooks.test_all_hooks import all_hooks, run

config, folder = sys.argv[1], Path(sys.argv[2])
distributed.init_process_group("gloo")
rank = distributed.get_rank()


def outcome(name, hooks, fault=None):
    with fault if fault and rank == 1 else contextlib.nullcontext():
        try:
            options = {"custom_hooks": hooks, "val_dataloader": None, "val_evaluator": None}
            runner = run(config, folder / name, {**options, "val_cfg": None}, launcher="pytorch")
        except OpAccuracyError as error:
            return str(error)
    return runner.model.module.state_dict()


def outcome_of_a_test(fault):
    """The error, and whether the page was there by then. Rank 1 has fewer batches than rank 0."""
    options = {
        "custom_hooks": [
            {"type": "mmext.OpProfilerHook", "torch_interval": 0},
            {"type": "mmext.OpAccuracyHook", "interval": 1, "on_failure": "raise", "report": False},
        ],
        "test_dataloader.batch_size": 1,
        "test_dataloader.sampler.round_up": False,
    }
    weights, work_dir = folder / "on/epoch_2.pth", folder / "test"
    with fault if rank == 1 else contextlib.nullcontext():
        try:
            apis.test(config, weights, work_dir=work_dir, cfg_options=options, launcher="pytorch")
        except OpAccuracyError as error:
            return str(error), any(work_dir.glob("*/op_report.html"))
    return "", False


not_a_number = planted("active_rotated_filter", "backward", lambda output, args: output * torch.nan)
outcomes = {
    "on": outcome("on", all_hooks()),
    "off": outcome("off", []),
    "wrong": outcome("wrong", all_hooks(), planted("deform_conv2d", "forward", slightly_off)),
    "nan": outcome("nan", all_hooks(), not_a_number),
    "test": outcome_of_a_test(planted("deform_conv2d", "forward", slightly_off)),
}
torch.save(outcomes, folder / f"outcomes{rank}.pt")
distributed.destroy_process_group()

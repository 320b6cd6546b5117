"""For torchrun: four runs of the config in argv[1], whose outcomes each rank saves in argv[2]."""

import contextlib
import sys
from pathlib import Path

import torch
from torch import distributed

sys.path.insert(0, str(Path(__file__).parents[2]))

from mmext.hooks import OpAccuracyError
from tests.apis.test_all_hooks import all_hooks, run
from tests.hooks.faults import planted, slightly_off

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


not_a_number = planted("active_rotated_filter", "backward", lambda output, args: output * torch.nan)
outcomes = {
    "on": outcome("on", all_hooks()),
    "off": outcome("off", []),
    "wrong": outcome("wrong", all_hooks(), planted("deform_conv2d", "forward", slightly_off)),
    "nan": outcome("nan", all_hooks(), not_a_number),
}
torch.save(outcomes, folder / f"outcomes{rank}.pt")
distributed.destroy_process_group()

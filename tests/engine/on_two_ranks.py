"""For two ranks: runs of the toy config in argv[1], whose outcomes each rank saves in argv[2]."""

import signal
import sys
from pathlib import Path

import torch
from torch import distributed

sys.path.insert(0, str(Path(__file__).parents[2]))

from mmext.engine.folder_lock import folder_lock
from mmext.utils import UserError
from mmext.utils.signals import Terminated
from tests.engine import toy
from tests.engine.acceleration.test_model import step_with_a_fault_on_rank_one
from tests.engine.test_processes import BATCHINGS, detect, score

config, folder = sys.argv[1], Path(sys.argv[2])
distributed.init_process_group("gloo")
rank = distributed.get_rank()


def train(name, options, **arguments):
    runner = toy.train(config, folder / name, options, launcher="pytorch", **arguments)
    distributed.barrier()
    return toy.weights(runner), toy.scores(runner)


def both(name, start, options):
    options = {"train_dataloader.dataset.size": 12, **options}
    unbroken = train(name, options)
    return unbroken, train(f"{name}-resumed", options, resume=folder / name / start)


accumulating = {"optim_wrapper.accumulative_counts": 2, **toy.PLATEAU}
unseeded = {"randomness": {"seed": None, "diff_rank_seed": True}, **toy.PERSISTENT}
outcomes = {
    "pairs": [
        both("epochs", "epoch_1.pth", accumulating),
        both("endless", "iter_3.pth", {**toy.ENDLESS, **unseeded}),
    ],
    "scores": [score(config, folder, options, launcher="pytorch") for options in BATCHINGS],
}
try:
    train("apart", {}, resume=folder / f"epochs/epoch_{rank + 1}.pth")
except UserError as error:
    outcomes["apart"] = str(error)
(folder / "taken").mkdir(exist_ok=True)
with folder_lock(folder / "taken"):
    try:
        train("taken", {})
    except UserError as error:
        outcomes["taken"] = str(error)
outcomes["terminated"] = []
for stage, iteration in [("before_train_iter", 1), ("before_val_iter", 3)]:
    options = {"train_dataloader.dataset.size": 12, **accumulating}
    second_only = toy.at(stage, iteration, lambda _: rank and signal.raise_signal(signal.SIGTERM))
    try:
        train(stage, options | second_only)
    except Terminated:
        distributed.barrier()
        outcomes["terminated"].append(train(f"{stage}-resumed", options, resume=folder / stage))
detect(folder, "2.pkl", launcher="pytorch")
outcomes["accelerated"] = step_with_a_fault_on_rank_one()
torch.save(outcomes, folder / f"outcomes{rank}.pt")
distributed.destroy_process_group()

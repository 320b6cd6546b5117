"""For two ranks: runs of the toy config in argv[1], whose outcomes each rank saves in argv[2]."""

import sys
from pathlib import Path

import torch
from torch import distributed

sys.path.insert(0, str(Path(__file__).parents[2]))

from mmext.utils import UserError
from tests.engine import toy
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
detect(folder, "2.pkl", launcher="pytorch")
torch.save(outcomes, folder / f"outcomes{rank}.pt")
distributed.destroy_process_group()

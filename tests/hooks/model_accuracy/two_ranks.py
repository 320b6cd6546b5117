"""Two processes train the scripted detector. Run as `two_ranks DATA FOLDER`; see its test."""

import json
import multiprocessing
import sys
from pathlib import Path

import torch
from mmengine.model import MMDistributedDataParallel

from mmext.hooks import ModelAccuracyError
from tests.hooks.model_accuracy.scripted import Scripted, make_runner


def train(root, folder, hook, script):
    torch.manual_seed(0)
    model = MMDistributedDataParallel(module=Scripted(root, script), broadcast_buffers=False)
    runner = make_runner(folder, model, hook, launcher="pytorch")
    try:
        runner.train()
    except ModelAccuracyError as error:
        return {"error": str(error), "log_dir": runner.log_dir}
    return {
        "weights": [value.tolist() for value in model.state_dict().values()],
        "objects": sum(objects for objects, _ in model.module.matches),
        "scored": sorted({sample.img_id for sample in model.module.scored}),
        "log_dir": runner.log_dir,
    }


def work(rank, root, folder):
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    results = {
        "off": train(root, folder / "off", None, None),
        "on": train(root, folder / "on", {}, None),
        "stop": train(root, folder / "stop", {"on_failure": "raise"}, {0: "right", 3: "blind"}),
        "one fails": train(root, folder / "fails", {}, {0: "failing" if rank else "right"}),
    }
    (folder / f"{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    # Forking shares the imports, which take longer than the training.
    fork = multiprocessing.get_context("fork")
    paths = [Path(word) for word in sys.argv[1:]]
    ranks = [fork.Process(target=work, args=(rank, *paths), daemon=True) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(timeout=200)
    sys.exit(any(process.exitcode != 0 for process in ranks))

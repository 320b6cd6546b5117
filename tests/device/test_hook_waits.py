"""How often the three hooks make the host wait, on steps that they do not sample."""

import json
import multiprocessing
from collections import Counter
from pathlib import Path

import mmengine.runner
import pytest
import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.compat.mmengine_patches.devices import running_on
from tests.device import standin
from tests.device.processes import in_own_process
from tests.hooks.nan.test_origin import scaled_wrapper

# Of five steps, they check the first, time the second and score after the last.
HOOKS = [
    {"type": "mmext.OpProfilerHook", "torch_interval": 0, "report": False},
    {"type": "mmext.OpAccuracyHook", "on_failure": "raise", "report": False},
    {"type": "mmext.ModelAccuracyHook", "images": 2, "report": False},
]
UNGUARDED = [HOOKS[0], {**HOOKS[1], "check_finite": False}, HOOKS[2]]
UNSAMPLED = (2, 3)
SETTINGS = ("alone", "scaled", "rank 0", "rank 1")


class WaitsOfSteps(Hook):
    """Counts from the first hook of one iteration to that of the next, and ends the run early."""

    priority = "HIGHEST"

    def __init__(self):
        self.totals = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.totals.append(Counter(torch.standin.waits))
        if runner.iter > max(UNSAMPLED):
            raise StopIteration

    def of_step(self, step):
        return self.totals[step + 1] - self.totals[step]


def train(base, folder, hooks, scaled):
    config = Config.fromfile(base)
    config.work_dir, config.custom_hooks = str(folder), hooks
    config.experiment_name = str(folder).replace("/", "-")
    config.train_cfg = {"by_epoch": False, "max_iters": 5}
    config.train_dataloader.sampler = {"type": "InfiniteSampler"}
    config.val_cfg = config.val_dataloader = config.val_evaluator = config.param_scheduler = None
    config.default_hooks.checkpoint = config.default_hooks.logger = None
    runner, counter = Runner.from_cfg(config), WaitsOfSteps()
    runner.register_hook(counter)
    if scaled:  # The first of the unsampled steps overflows, as do those before it.
        runner.optim_wrapper = scaled_wrapper(runner.model, 1.0)
        scaler = torch.amp.GradScaler(standin.NAME, init_scale=2.0**30, backoff_factor=2.0**-9)
        runner.optim_wrapper.loss_scaler = scaler
        weight = [w for w in runner.model.parameters() if w.requires_grad][-1]
        weight.register_hook(lambda grad: grad + (torch.inf if runner.iter <= UNSAMPLED[0] else 0))
    with pytest.raises(StopIteration):
        runner.train()
    weights = torch.cat([weight.detach().cpu().flatten() for weight in runner.model.parameters()])
    return [counter.of_step(step) for step in UNSAMPLED], weights


def compare(base, folder, scaled=False, hooks=HOOKS):
    """The waits that the hooks add to each unsampled step, and whether they changed a weight."""
    with running_on(torch.device(standin.NAME)):
        alone, weights = train(base, folder / "off", [], scaled)
        watched, watched_weights = train(base, folder / "on", hooks, scaled)
    added = [[*(on - off).elements()] for on, off in zip(watched, alone, strict=True)]
    return {"added": added, "same weights": torch.equal(weights, watched_weights)}


def one_rank(rank, base, folder):
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    # MMEngine cannot copy into a subclass of Tensor. The seed has made the ranks' weights equal.
    mmengine.runner.runner.broadcast = lambda weight: None
    (folder / f"{rank}.json").write_text(json.dumps(compare(base, folder / f"rank{rank}")))


def try_settings(base, folder):
    standin.install(as_gpu=True)
    folder, fork = Path(folder), multiprocessing.get_context("fork")
    # Before any backward pass, whose threads a fork would lose.
    ranks = [fork.Process(target=one_rank, args=(n, base, folder), daemon=True) for n in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(timeout=300)
    found = {f"rank {n}": json.loads((folder / f"{n}.json").read_text()) for n in range(2)}
    found["alone"] = compare(base, folder / "alone")
    found["scaled"] = compare(base, folder / "scaled", scaled=True)
    found["unguarded"] = compare(base, folder / "unguarded", hooks=UNGUARDED)
    return found


@pytest.fixture(scope="module")
def found(tiny_config, tmp_path_factory):
    return in_own_process(try_settings, tiny_config, tmp_path_factory.mktemp("waits"))


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_hooks_add_one_wait(found, setting):
    """It is the look at the loss and the gradients."""
    added = found[setting]["added"]
    assert [len(waits) for waits in added] == [1] * len(UNSAMPLED), added


def test_without_that_look_they_add_none(found):
    assert found["unguarded"]["added"] == [[]] * len(UNSAMPLED)


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_hooks_change_no_weight(found, setting):
    assert found[setting]["same weights"]

"""One seed gives one result, and a resumed run gives that of an unbroken one."""

import multiprocessing
import time
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, Runner
from torch.utils.data import BatchSampler

from mmext.apis import load_config
from mmext.engine.train_loops import stop_workers
from mmext.utils import UserError
from tests.engine import toy
from tests.engine.toy import scores, train, weights
from tests.hooks import test_all_hooks as real
from tests.hooks.toy import read_log

pytestmark = [real.pytestmark, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

DRIFT = "will not reach the very weights"
EVERY_ITERATION = {"default_hooks.checkpoint": toy.BY_ITERATION["default_hooks.checkpoint"]}
BEST = {"type": "CheckpointHook", "interval": 1, "save_best": "toy/iter", "rule": "greater"}
EARLY_STOP = {"type": "EarlyStoppingHook", "monitor": "toy/iter", "rule": "less", "patience": 2}
CASES = {
    "epochs": ({}, "epoch_1 epoch_2 epoch_3"),
    "workers": (toy.WORKERS, "epoch_1"),
    "persistent workers": (toy.PERSISTENT, "epoch_2"),
    "no seed": ({"randomness.seed": None}, "epoch_1"),
    "no seed, by rank": ({"randomness": {"seed": None, "diff_rank_seed": True}}, "epoch_1"),
    "accumulation": ({"optim_wrapper.accumulative_counts": 2}, "epoch_1"),
    "plateau": (toy.PLATEAU, "epoch_2"),
    "plateau, saved again as the best": (
        {**toy.PLATEAU, "default_hooks.checkpoint": BEST},
        "epoch_2",
    ),
    "early stop": (
        {"custom_hooks": [EARLY_STOP], "train_cfg.max_epochs": 9, "default_hooks.checkpoint": BEST},
        "epoch_1 epoch_2 epoch_3",
    ),
    "moving average": ({"custom_hooks": [{"type": "EMAHook", "momentum": 0.3}]}, "epoch_1"),
    "within an epoch": (EVERY_ITERATION, "iter_3 iter_4"),
    "within an epoch, workers": ({**EVERY_ITERATION, **toy.PERSISTENT}, "iter_4"),
    "iterations over passes": (toy.BY_ITERATION, "iter_2 iter_3 iter_7 iter_8"),
    "endless": (toy.ENDLESS, "iter_4"),
    "endless, workers": ({**toy.ENDLESS, **toy.PERSISTENT}, "iter_5"),
    "a sampler that draws": (
        {**toy.BY_ITERATION, "train_dataloader.sampler.type": f"{toy.__name__}.GlobalShuffle"},
        "iter_4",
    ),
}


@pytest.mark.parametrize(("options", "starts"), CASES.values(), ids=CASES)
def test_a_resumed_run_equals_an_unbroken_one(toy_config, tmp_path, options, starts):
    unbroken = train(toy_config, tmp_path, options)
    for start in starts.split():
        resumed = train(toy_config, tmp_path / start, options, resume=tmp_path / f"{start}.pth")
        assert weights(resumed) == weights(unbroken), start
        assert scores(resumed) == scores(unbroken), start
        assert resumed.iter == unbroken.iter
        for false_alarm in (DRIFT, "iterations is lost", "and ignores", "schedule follows"):
            assert false_alarm not in read_log(resumed)


@pytest.mark.parametrize("options", [toy.PERSISTENT, {**toy.ENDLESS, **toy.PERSISTENT}])
def test_no_worker_outlives_a_run(toy_config, tmp_path, options):
    before = set(multiprocessing.active_children())
    runner = train(toy_config, tmp_path, options)
    assert set(multiprocessing.active_children()) <= before
    assert next(iter(runner.train_dataloader)) is not None
    stop_workers(runner)


def test_a_run_does_not_take_the_log_folder_of_one_from_the_same_second(toy_config, tmp_path):
    time.sleep(1.01 - time.time() % 1)
    taken = tmp_path / time.strftime("%Y%m%d_%H%M%S")
    taken.mkdir()
    assert Path(train(toy_config, tmp_path).log_dir) != taken


def test_s2anet_with_its_augmentation_and_hooks(tiny_config, tmp_path):
    options = {"train_dataloader.num_workers": 1, "train_dataloader.persistent_workers": True}
    with toy.quick_runners():
        unbroken = real.run(tiny_config, tmp_path, options)
        resumed = real.run(tiny_config, tmp_path / "b", options, resume=tmp_path / "epoch_1.pth")
    assert real.differing(resumed.model.state_dict(), unbroken.model.state_dict()) == []


class Inputs(Hook):
    def before_train(self, runner):
        runner.seen = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        runner.seen.extend(data_batch["inputs"][0])


def test_the_seed_alone_decides_what_workers_load(toy_config, tmp_path):
    def run(name, options):
        hooks = {"custom_hooks": [{"type": f"{__name__}.Inputs"}]}
        return train(toy_config, tmp_path / name, {**hooks, **options})

    one, two = run("one", {"train_dataloader.num_workers": 1}), run("two", toy.PERSISTENT)
    assert weights(one) == weights(two)
    # MMEngine's workers repeat their random numbers in each epoch, unless they persist.
    assert len({round(value % 1, 9) for value in one.seen}) == 18
    other = run("other", {"train_dataloader.num_workers": 1, "randomness.seed": 1})
    assert not set(other.seen) & set(one.seen)


def test_an_endless_run_with_no_workers_has_the_weights_of_mmengines_loop(toy_config, tmp_path):
    options = {**toy.ENDLESS, "train_cfg.val_interval": 8}
    with toy.quick_runners():
        plain = Runner.from_cfg(load_config(toy_config, work_dir=tmp_path, cfg_options=options))
        plain.train()
    assert weights(train(toy_config, tmp_path / "ours", options)) == weights(plain)


def test_skipped_batches_are_not_loaded(toy_config, tmp_path, monkeypatch):
    options = {**toy.BY_ITERATION, "val_cfg": None, "val_dataloader": None, "val_evaluator": None}
    train(toy_config, tmp_path, options)
    monkeypatch.setattr(toy.Points, "loaded", 0)
    train(toy_config, tmp_path, options, resume=tmp_path / "iter_7.pth")
    assert toy.Points.loaded == 2


def test_a_loader_with_no_batch_is_refused(toy_config, tmp_path):
    options = {"train_dataloader.batch_size": 7, "train_dataloader.drop_last": True}
    with pytest.raises(UserError, match="gives no batch"):
        train(toy_config, tmp_path, {**toy.BY_ITERATION, **options})


@pytest.fixture(scope="module")
def finished(toy_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return train(toy_config, folder), folder


def edited(finished, folder, edit):
    checkpoint = torch.load(finished[1] / "epoch_1.pth", weights_only=True)
    edit(checkpoint)
    torch.save(checkpoint, folder / "edited.pth")
    return folder / "edited.pth"


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (
            lambda saved: saved["mmext_run"]["ranks"].append({}),
            "ran on 2 process(es), and now on 1",
        ),
        (lambda saved: saved["mmext_run"]["ranks"][0].update(threads=999), "ran on 999 thread(s)"),
        (lambda saved: saved.pop("optimizer"), "holds no optimizer"),
    ],
)
def test_an_inexact_resumption_goes_on_and_says_so(toy_config, finished, tmp_path, edit, reason):
    resumed = train(toy_config, tmp_path, resume=edited(finished, tmp_path, edit))
    assert (resumed.epoch, resumed.iter) == (3, 9)
    assert [line for line in read_log(resumed).splitlines() if DRIFT in line and reason in line]


def test_a_checkpoint_from_before_the_random_state_was_saved(toy_config, finished, tmp_path):
    path = Path(__file__).parents[1] / "data/toy_epoch_1.ckpt"
    stored = torch.load(path, weights_only=True)
    assert "mmext_run" not in stored
    loaded = train(toy_config, tmp_path, {"train_cfg.max_epochs": 1}, resume=path)
    assert weights(loaded) == {name: t.tolist() for name, t in stored["state_dict"].items()}

    resumed = train(toy_config, tmp_path, resume=path)
    assert (resumed.epoch, resumed.iter, resumed.max_iters) == (3, 9, 9)
    assert {int(s["step"]) for s in resumed.optim_wrapper.optimizer.state.values()} == {9}
    assert resumed.optim_wrapper.get_lr() == finished[0].optim_wrapper.get_lr()
    assert len(resumed.message_hub.get_scalar("train/loss").data[0]) == 9
    assert f"{DRIFT} of an unbroken one: its checkpoint holds no random state" in read_log(resumed)


def test_fine_tuning_that_was_killed_before_its_first_checkpoint(toy_config, finished, tmp_path):
    options = {"load_from": str(finished[1] / "epoch_3.pth")}
    resumed = train(toy_config, tmp_path / "a", options, resume=True)
    assert weights(resumed) == weights(train(toy_config, tmp_path / "b", options))
    assert weights(resumed) != weights(finished[0])
    assert "starts afresh" in read_log(resumed)


def test_a_run_that_stopped_early_goes_on_without_the_hook(toy_config, tmp_path):
    options = CASES["early stop"][0]
    stopped = train(toy_config, tmp_path, options).epoch
    again = train(toy_config, tmp_path, options, resume=True)
    assert again.epoch == stopped == 3
    assert "had stopped early" in read_log(again)
    longer = {**options, "custom_hooks": [], "train_cfg.max_epochs": 4}
    assert train(toy_config, tmp_path, longer, resume=True).epoch == 4


class Meddles(Hook):
    """Changes the batch size to 3 in one of the ways that MMEngine's loops allow."""

    def __init__(self, way):
        self.way = way

    def before_train(self, runner):
        runner.sizes = []
        next(iter(runner.train_dataloader))

    def before_train_epoch(self, runner):
        loop = runner.train_loop
        other = runner.build_dataloader({**runner.cfg.train_dataloader, "batch_size": 3}, seed=0)
        if self.way == "iterator":
            loop.dataloader_iterator = type(loop.dataloader_iterator)(other)
        elif self.way == "loader" and runner.epoch:
            loop.dataloader = other
        elif runner.epoch:
            assert type(loop.dataloader.batch_sampler) is BatchSampler
            loop.dataloader.batch_sampler.batch_size = 3

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        runner.sizes.append(len(data_batch["inputs"][0]))


@pytest.mark.parametrize(
    ("way", "options", "sizes"),
    [
        ("loader", {}, [2, 2, 2, 3, 3, 3, 3]),
        ("sampler", toy.PERSISTENT, [2, 2, 2, 3, 3, 3, 3]),
        ("iterator", toy.ENDLESS, [3] * 8),
    ],
)
def test_a_hook_may_change_the_loader(toy_config, tmp_path, way, options, sizes):
    hooks = {"custom_hooks": [{"type": f"{__name__}.Meddles", "way": way}]}
    assert train(toy_config, tmp_path, {**options, **hooks}).sizes == sizes


def test_newer_training_state_is_refused(toy_config, finished, tmp_path):
    newer = edited(finished, tmp_path, lambda saved: saved["mmext_run"].update(version=2))
    with pytest.raises(UserError, match="Upgrade mmext"):
        train(toy_config, tmp_path, resume=newer)


def test_the_checkpoints_seed_wins(toy_config, finished, tmp_path):
    resumed = train(
        toy_config, tmp_path, {"randomness.seed": 5}, resume=finished[1] / "epoch_1.pth"
    )
    assert weights(resumed) == weights(finished[0])
    assert "seed, 0, in place of the config's 5" in read_log(resumed)


class OwnLoop(EpochBasedTrainLoop):
    pass


def test_a_loop_of_ones_own_is_kept(toy_config, finished, tmp_path):
    loop = {"train_cfg": {"_delete_": True, "type": f"{__name__}.OwnLoop", "max_epochs": 2}}
    resumed = train(toy_config, tmp_path, loop, resume=finished[1] / "epoch_1.pth")
    assert type(resumed.train_loop) is OwnLoop
    assert DRIFT in read_log(resumed)
    assert (tmp_path / "last_checkpoint").read_text() == str(tmp_path / "epoch_2.pth")

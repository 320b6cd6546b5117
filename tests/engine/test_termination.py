"""SIGTERM saves a checkpoint, from which the run resumes exactly."""

import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
from mmengine.config import config as config_module

from mmext import apis
from mmext.utils.signals import Terminated
from tests.engine import toy
from tests.engine.test_resuming import pytestmark  # noqa: F401
from tests.engine.test_runner import FLEXIBLE
from tests.engine.toy import scores, train, weights

RARE = {"default_hooks.checkpoint": {"type": "CheckpointHook", "interval": 3}}
WEIGHTS_ONLY = {"type": "CheckpointHook", "by_epoch": False, "interval": 1, "save_optimizer": False}
AVERAGED = [{"type": "EMAHook", "momentum": 0.3}]
ACCUMULATING = {"optim_wrapper.accumulative_counts": 2}
# The options, other hooks, where the signal comes, and the checkpoint that the run ends with.
CASES = {
    "within an epoch": (ACCUMULATING, [], ("before_train_iter", 4), "iter_5"),
    "an epoch's last step": ({}, [], ("before_train_iter", 5), "iter_6"),
    "flexible": (FLEXIBLE | toy.ENDLESS, [], ("before_train_iter", 3), "iter_4"),
    "no optimiser": (
        toy.BY_ITERATION | {"default_hooks.checkpoint": WEIGHTS_ONLY},
        [],
        ("before_train_iter", 3),
        "iter_4",
    ),
    "validating": (RARE | toy.PLATEAU, [], ("before_val_iter", 6), "iter_6"),
    "validating, saved": ({}, AVERAGED, ("before_val_iter", 6), "epoch_2"),
    "validating other weights": (RARE, AVERAGED, ("before_val_iter", 6), "iter_7"),
}


def terminate(runner):
    """As a scheduler does, another process signals the run and then its workers."""
    ids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
    assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
    subprocess.run(["sh", "-c", 'kill "$@"', "sh", *map(str, ids)], check=True)


@pytest.fixture(autouse=True)
def no_other_children(monkeypatch):
    before, active = set(multiprocessing.active_children()), multiprocessing.active_children
    monkeypatch.setattr(multiprocessing, "active_children", lambda: set(active()) - before)


@pytest.mark.parametrize(("options", "hooks", "place", "name"), CASES.values(), ids=CASES)
def test_the_run_resumes_exactly(toy_config, tmp_path, options, hooks, place, name):
    options = {**options, "custom_hooks": hooks}
    with pytest.raises(Terminated, match=f"which --resume takes, is .*/{name}.pth"):
        train(toy_config, tmp_path / "a", options | toy.at(*place, terminate, *hooks))
    resumed = train(toy_config, tmp_path / "b", options, resume=tmp_path / "a")
    unbroken = train(toy_config, tmp_path, options)
    assert (weights(resumed), scores(resumed)) == (weights(unbroken), scores(unbroken))


@pytest.mark.skipif(sys.platform != "linux", reason="needs sigwaitinfo")
def test_workers_outlive_the_jobs_signal_and_still_end(toy_config, tmp_path):
    options = toy.PERSISTENT | {"train_dataloader.dataset.size": 20, "train_cfg.max_epochs": 1}
    workers = []

    def note_and_terminate(runner):
        workers.extend(multiprocessing.active_children())
        terminate(runner)
        workers[0].join(0.1)
        assert [worker.is_alive() for worker in workers] == [True, True]

    with pytest.raises(Terminated, match=r"iter_2\.pth"):
        train(toy_config, tmp_path, options | toy.at("before_train_iter", 1, note_and_terminate))
    for worker in workers:
        worker.terminate()  # As multiprocessing does at exit, before it waits.
        worker.join(30)
        assert worker.exitcode is not None


def test_the_next_checkpoint_replaces_that_of_sigterm(toy_config, tmp_path, no_pause):
    options = {"default_hooks.checkpoint": {"type": "CheckpointHook", "interval": 1}}
    options["default_hooks.checkpoint"]["max_keep_ckpts"] = 1
    for step in (3, 4):
        stop = toy.at("before_train_iter", step, terminate)
        with pytest.raises(Terminated):
            train(toy_config, tmp_path, options | stop, resume=True)
        assert {path.stem for path in tmp_path.glob("*.pth")} == {"epoch_1", f"iter_{step + 1}"}
    train(toy_config, tmp_path, options, resume=True)
    assert [path.stem for path in tmp_path.rglob("*.pth")] == ["epoch_3"]


def test_a_programs_own_handler_stays(toy_config, tmp_path):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: seen.append(number))
    try:
        assert train(toy_config, tmp_path, toy.at("before_train_iter", 1, terminate)).epoch == 3
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [signal.SIGTERM]


def test_ctrl_c_while_the_config_is_formatted(toy_config, tmp_path, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(config_module, "FormatCode", interrupt)
    with pytest.raises(KeyboardInterrupt):
        apis.train(toy_config, work_dir=tmp_path)

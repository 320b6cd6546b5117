"""A work folder that is used, in use, full, or has a name that is not UTF-8."""

import errno
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mmext import apis
from mmext.engine import folder_lock
from mmext.utils import UserError
from tests.engine import toy
from tests.engine.test_kills import files
from tests.engine.test_resuming import BEST
from tests.engine.test_runner import FLEXIBLE
from tests.engine.toy import train, weights
from tests.hooks import test_all_hooks as real
from tests.hooks.toy import read_log
from tests.support.faults import room_for

pytestmark = [real.pytestmark, pytest.mark.usefixtures("no_pause")]
KINDS = pytest.mark.parametrize("kind", [{}, FLEXIBLE], ids=["plain", "flexible"])
ANOTHER = {"randomness.seed": 1, "train_cfg.max_epochs": 2}


def checkpoints(folder):
    return {name: data for name, data in files(folder).items() if name.endswith(".pth")}


def fail(runner):
    raise MemoryError


@KINDS
def test_an_earlier_run_is_moved_aside(toy_config, tmp_path, kind):
    options = {**kind, "default_hooks.checkpoint": BEST | {"published_keys": "state_dict"}}
    first = train(toy_config, tmp_path, options)
    (tmp_path / "toy.py").write_text("the first run's")
    before = checkpoints(tmp_path)
    assert len(before) == 6
    (tmp_path / "backbone.pth").write_text("the user's")

    second = train(toy_config, tmp_path, kind | ANOTHER)
    earlier = tmp_path / "earlier_1"
    assert checkpoints(earlier) == before
    assert (
        (earlier / "toy.py").read_text() == "the first run's" != (tmp_path / "toy.py").read_text()
    )
    assert set(checkpoints(tmp_path)) == {"backbone.pth", "epoch_1.pth", "epoch_2.pth"}
    assert f"6 checkpoint(s) of an earlier run were moved to {earlier}." in read_log(second)
    assert weights(train(toy_config, tmp_path, kind | ANOTHER, resume=True)) == weights(second)
    assert weights(train(toy_config, tmp_path, kind, resume=earlier)) == weights(first)


def test_a_run_that_fails_before_it_trains_changes_nothing(toy_config, tmp_path):
    train(toy_config, tmp_path)
    (tmp_path / "toy.py").write_text("the first run's")
    before = files(tmp_path)
    with pytest.raises(MemoryError):
        train(toy_config, tmp_path, toy.at("before_train_iter", 0, fail))
    assert files(tmp_path) == before


@pytest.mark.parametrize(("name", "resume"), [("epoch_3.pth", False), ("", True)])
def test_fine_tuning_from_the_same_folder_can_be_tried_again(toy_config, tmp_path, name, resume):
    train(toy_config, tmp_path)
    options = {"load_from": str(tmp_path / name), "train_cfg.max_epochs": 1}
    unbroken = train(toy_config, tmp_path / "b", options)
    with pytest.raises(MemoryError):
        train(toy_config, tmp_path, options | toy.at("before_train_iter", 1, fail))
    # Another run is only told, since the folder's owner may have meant to replace the file.
    with pytest.raises(UserError, match=f"moved it aside. Name {tmp_path / 'earlier_1' / name}"):
        train(toy_config, tmp_path / "c", options)
    again = train(toy_config, tmp_path, options, resume=resume)
    assert weights(again) == weights(unbroken)
    assert f"Using {tmp_path / 'earlier_1' / name}." in read_log(again)


def test_a_best_checkpoint_that_was_moved_does_not_fail_the_end(toy_config, tmp_path):
    hook = BEST | {"rule": "less", "published_keys": "state_dict"}  # The first stays the best.
    options = {"default_hooks.checkpoint": hook}
    train(toy_config, tmp_path, options)
    train(toy_config, tmp_path, {"train_cfg.max_epochs": 1})
    resumed = train(toy_config, tmp_path, options, resume=tmp_path / "earlier_1/epoch_2.pth")
    assert "epoch_1.pth is no longer there, and so is not published" in read_log(resumed)


def test_a_test_leaves_the_config_of_the_training(toy_config, tmp_path):
    train(toy_config, tmp_path, {"train_cfg.max_epochs": 1})
    (tmp_path / "toy.py").write_text("the training's")
    with toy.quick_runners():
        apis.test(toy_config, tmp_path, work_dir=tmp_path)
    assert (tmp_path / "toy.py").read_text() == "the training's"


def test_going_back_keeps_the_later_checkpoints(toy_config, tmp_path):
    unbroken = train(toy_config, tmp_path)
    before = checkpoints(tmp_path)
    options = toy.at("before_train_iter", 4, fail)
    with pytest.raises(MemoryError):
        train(toy_config, tmp_path, options, resume=tmp_path / "epoch_1.pth")
    assert checkpoints(tmp_path) == {"epoch_1.pth": before.pop("epoch_1.pth")}
    assert checkpoints(tmp_path / "earlier_1") == before
    assert (tmp_path / "last_checkpoint").read_text() == str(tmp_path / "epoch_1.pth")
    assert weights(train(toy_config, tmp_path, resume=True)) == weights(unbroken)
    assert not (tmp_path / "earlier_2").exists()


def test_resuming_another_folders_run_removes_nothing_here(toy_config, tmp_path):
    hook = {"type": "CheckpointHook", "interval": 1, "filename_tmpl": "model-{:02d}.pth"}
    hook["out_dir"] = str(tmp_path / "store")
    train(toy_config, tmp_path / "here", {"default_hooks.checkpoint": hook})
    before = checkpoints(tmp_path / "store/here")
    options = {"default_hooks.checkpoint": hook | {"max_keep_ckpts": 1}}
    train(toy_config, tmp_path / "there", options | ANOTHER)
    train(toy_config, tmp_path / "here", options, resume=tmp_path / "there")
    assert checkpoints(tmp_path / "store/here/earlier_1") == before
    assert set(checkpoints(tmp_path / "store/here")) == {"model-03.pth"}


@KINDS
def test_a_second_run_is_refused_and_changes_nothing(toy_config, tmp_path, kind):
    def start_another(runner):
        before = sorted(tmp_path.rglob("*")), files(tmp_path)
        for resume in (False, True):
            with pytest.raises(UserError, match="Another `mmext train` is running"):
                train(toy_config, tmp_path, kind, resume=resume)
        assert (sorted(tmp_path.rglob("*")), files(tmp_path)) == before
        runner.refused = True

    assert train(toy_config, tmp_path, toy.at("before_train_iter", 4, start_another)).refused


def test_a_kill_frees_the_lock_though_a_worker_lives_on(tmp_path):
    reader, writer = os.pipe()
    if (holder := os.fork()) == 0:
        try:
            with folder_lock.folder_lock(tmp_path):
                if os.fork() == 0:
                    os.write(writer, str(os.getpid()).encode())
                time.sleep(60)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb", buffering=0) as pipe:
        worker = int(pipe.read(20))
    try:
        with pytest.raises(UserError, match="is running"), folder_lock.folder_lock(tmp_path):
            pass
    finally:
        os.kill(holder, signal.SIGKILL)
        os.waitpid(holder, 0)
    try:
        with folder_lock.folder_lock(tmp_path):
            pass
    finally:
        os.kill(worker, signal.SIGKILL)


def test_a_run_in_another_thread(toy_config, tmp_path):
    """Only the main thread may handle signals."""
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(train, toy_config, tmp_path).result().epoch == 3


def test_a_file_system_without_locks_gets_a_warning(toy_config, tmp_path, monkeypatch):
    def flock(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    assert "Cannot lock" in read_log(train(toy_config, tmp_path))


@KINDS
@pytest.mark.parametrize(("room", "name"), [(0, r"\d\.log"), (20_000, r"epoch_2\.pth")])
def test_a_full_disk_is_one_error(toy_config, tmp_path, capsys, kind, room, name):
    with room_for(None) as shrink, pytest.raises(UserError) as raised:
        train(toy_config, tmp_path, kind | toy.at("before_train_iter", 4, lambda _: shrink(room)))
    raised.match(rf"no room to write \S+{name}: .* which --resume takes, is \S+epoch_1.pth")
    assert "Traceback" not in capsys.readouterr().err
    assert set(files(tmp_path)) == {"toy.py", "last_checkpoint", "epoch_1.pth"}


@KINDS
@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf_8(toy_config, tmp_path, capsys, kind):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    train(toy_config, folder, kind | {"train_cfg.max_epochs": 1})
    resumed = train(toy_config, folder, kind, resume=True)
    assert "resumed epoch: 1" in read_log(resumed)
    assert r"caf\udce9" in read_log(resumed)
    assert "Traceback" not in capsys.readouterr().err

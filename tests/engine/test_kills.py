"""A kill between any two changes to the work folder loses no checkpoint and leaves no litter."""

import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from mmengine.hooks import CheckpointHook

from tests.engine import toy
from tests.engine.test_runner import OWN_RUNNER
from tests.engine.toy import train, weights
from tests.hooks import test_all_hooks as real

pytestmark = real.pytestmark


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@contextmanager
def kills_recorded(folder):
    """Yield a list that gets the folder's files as SIGKILL would leave them, at each moment."""
    moments, watched = [], [folder]

    def watch(event, arguments):
        if not watched or event not in ("open", "os.rename", "os.remove"):
            return
        path = arguments[0]
        if isinstance(path, str | Path) and Path(path).parent == folder:
            writes = event == "open" and "w" in (arguments[1] or "")
            if writes or event != "open":
                moments.append(files(folder))
            if writes:
                moments.append({**moments[-1], Path(path).name: b""})

    sys.addaudithook(watch)  # It cannot be removed.
    try:
        yield moments
    finally:
        watched.clear()


def outline(moment):
    """What a resumption can depend on. Unfinished files differ only in their random names."""
    return frozenset(
        (
            name.startswith(".partial") or name,
            name.startswith(".partial") or len(data),
            name == "last_checkpoint" and data,
        )
        for name, data in moment.items()
    )


class OwnSaver(CheckpointHook):
    pass


@pytest.mark.parametrize(("best", "own"), [(None, False), ("toy/iter", False), ("toy/iter", True)])
def test_a_kill_at_every_moment(toy_config, tmp_path, best, own):
    kind = f"{__name__}.OwnSaver" if own else "CheckpointHook"
    hook = {"type": kind, "interval": 1, "max_keep_ckpts": 1}
    options = {
        **(OWN_RUNNER if own else {}),
        "default_hooks.checkpoint": {**hook, "save_best": best, "rule": "greater"},
        "train_cfg.max_epochs": 2,
    }
    with kills_recorded(tmp_path) as moments:
        unbroken = weights(train(toy_config, tmp_path, options))
    wanted = {"toy.py", "last_checkpoint", "epoch_2.pth"}
    wanted |= {"best_toy_iter_epoch_2.pth"} if best else set()
    assert set(files(tmp_path)) == wanted

    for kind in ("epoch", "best") if best else ("epoch",):
        has_one = [any(name.startswith(kind) for name in moment) for moment in moments]
        assert has_one == sorted(has_one), f"for a moment, there was no {kind} checkpoint"
    assert all(data for moment in moments for name, data in moment.items() if name[0] != ".")

    distinct = {outline(moment): moment for moment in moments}.values()
    assert len(distinct) >= 10
    for moment in distinct:
        shutil.rmtree(tmp_path)
        tmp_path.mkdir()
        for name, data in moment.items():
            (tmp_path / name).write_bytes(data)
        assert weights(train(toy_config, tmp_path, options, resume=True)) == unbroken, list(moment)
        assert set(files(tmp_path)) == wanted, list(moment)
        assert (tmp_path / "last_checkpoint").read_text() == str(tmp_path / "epoch_2.pth")


def test_a_config_in_the_work_folder_is_not_overwritten(tmp_path):
    config = toy.write_config(tmp_path)
    text = config.read_text()
    train(config, tmp_path, {"train_cfg.max_epochs": 1})
    assert config.read_text() == text


def test_resuming_in_another_folder_leaves_the_first_as_it_was(toy_config, tmp_path):
    hook = {"type": "CheckpointHook", "interval": 1, "save_best": "toy/iter", "rule": "greater"}
    options = {"default_hooks.checkpoint": hook}
    first, second = tmp_path / "first", tmp_path / "second"
    train(toy_config, first, {**options, "train_cfg.max_epochs": 1})
    before = files(first)
    assert "best_toy_iter_epoch_1.pth" in before
    train(toy_config, second, options, resume=first / "epoch_1.pth")
    assert files(first) == before
    assert [path.name for path in second.glob("best_*")] == ["best_toy_iter_epoch_3.pth"]


def test_a_moved_folder_does_not_resume_the_run_in_its_old_place(toy_config, tmp_path):
    place, moved = tmp_path / "run", tmp_path / "moved"
    unbroken = weights(train(toy_config, place))
    place.rename(moved)
    assert weights(train(toy_config, place, {"randomness.seed": 1})) != unbroken
    assert weights(train(toy_config, moved, resume=True)) == unbroken

"""Putting mmext's loops in the place of MMEngine's. The saved config does not change."""

from collections.abc import Mapping
from typing import Any

from mmengine.registry import LOOPS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner, TestLoop, ValLoop

from .checkpoint.state import warn_of_drift
from .eval_loops import WholeBatchTestLoop, WholeBatchValLoop
from .train_loops import ResumableEpochLoop, ResumableIterLoop

_OURS: dict[Any, type] = {
    EpochBasedTrainLoop: ResumableEpochLoop,
    IterBasedTrainLoop: ResumableIterLoop,
    ValLoop: WholeBatchValLoop,
    TestLoop: WholeBatchTestLoop,
}


def choose_loops(runner: Runner, resumed: Mapping[str, Any] | None) -> None:
    """Change the loops that a new runner will build. Those of other types stay as they are."""
    train = None
    if isinstance(runner, Runner):
        runner._val_loop = _replacement(runner._val_loop, ValLoop) or runner._val_loop
        runner._test_loop = _replacement(runner._test_loop, TestLoop) or runner._test_loop
        train = _replacement(runner._train_loop, None)
    if train is not None:
        runner._train_loop = {**train, "resumed": resumed}
    elif runner.cfg.get("resume"):
        warn_of_drift(runner, "its runner or training loop is not one of MMEngine's plain ones")


def _replacement(loop: Any, default: type | None) -> dict[str, Any] | None:
    if not isinstance(loop, dict):
        return None
    settings = dict(loop)
    if "type" not in settings and "by_epoch" in settings:
        default = EpochBasedTrainLoop if settings.pop("by_epoch") else IterBasedTrainLoop
    kind = settings.get("type", default)
    ours = _OURS.get(LOOPS.get(kind) if isinstance(kind, str) else kind)
    return None if ours is None else {**settings, "type": ours}

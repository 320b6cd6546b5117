"""A run that diverges ends with an error, and keeps its last finite checkpoint."""

import pytest
import torch

from mmext.utils import UserError
from mmext.utils.state_dicts import non_finite_tensors
from tests.engine import toy
from tests.engine.test_resuming import BEST, pytestmark  # noqa: F401
from tests.engine.test_runner import FLEXIBLE
from tests.engine.toy import train
from tests.hooks.toy import read_records

ROTATING = BEST | {"by_epoch": False, "max_keep_ckpts": 1}
TOO_FAST = {**toy.BY_ITERATION, "optim_wrapper.optimizer.lr": 1e7}


@pytest.mark.parametrize("kind", [{}, FLEXIBLE], ids=["plain", "flexible"])
def test_the_last_finite_checkpoint_is_kept(toy_config, tmp_path, kind):
    options = {**kind, **TOO_FAST, "default_hooks.checkpoint": ROTATING}
    with pytest.raises(UserError, match="has diverged") as raised:
        train(toy_config, tmp_path, options)
    (kept,) = tmp_path.glob("iter_*.pth")
    assert f"after iteration {int(kept.stem[5:]) + 1}, " in str(raised.value)
    assert str(kept) == (tmp_path / "last_checkpoint").read_text()
    assert str(kept) in str(raised.value)
    for path in tmp_path.glob("*.pth"):
        assert not non_finite_tensors(torch.load(path, weights_only=True)["state_dict"])


def test_the_hooks_report_is_drawn(toy_config, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("mmext.hooks.report.write_report", drawn.extend)
    hook = {"type": "mmext.OpProfilerHook", "torch_interval": 0}
    with pytest.raises(UserError, match="after iteration 2,"):
        train(toy_config, tmp_path, toy.at("after_train_iter", 0, poison, hook))
    (folder,) = drawn
    assert len(read_records(folder, "losses")) == 2


class Masked(toy.Net):
    """A trained weight with an infinity, as a CRF has for a transition that cannot be."""

    def __init__(self):
        super().__init__()
        self.transitions = torch.nn.Parameter(torch.tensor([0, -torch.inf]))


def test_a_weight_may_be_infinite_from_the_start_but_not_turn_nan(toy_config, tmp_path):
    options = {"model.type": f"{__name__}.Masked", "train_cfg.max_epochs": 1}
    assert train(toy_config, tmp_path / "a", options).epoch == 1
    spoil = toy.at("after_train_iter", 0, lambda runner: runner.model.transitions.data.mul_(0))
    with pytest.raises(UserError, match=r"not finite \(transitions\)"):
        train(toy_config, tmp_path / "b", options | spoil)


def poison(runner):
    runner.model.layers[0].bias.data[0] = torch.nan


@pytest.mark.parametrize(("step", "found"), [(0, 2), (2, 3), (7, 8)])
def test_it_ends_with_no_checkpoint_due(toy_config, tmp_path, step, found):
    """By the next loss, before a validation, and at the end."""
    options = {**toy.BY_ITERATION, **toy.at("after_train_iter", step, poison)}
    options |= {"default_hooks.checkpoint": None}
    if step == 7:
        options |= {"val_cfg": None, "val_dataloader": None, "val_evaluator": None}
    with pytest.raises(UserError, match=rf"iteration {found}, .*layers.0.*No checkpoint"):
        train(toy_config, tmp_path, options)


class Skipping(toy.Net):
    """Some steps overflow and change no weight, as under a loss scaler. A mask has infinities."""

    def __init__(self, bad_steps):
        super().__init__()
        self.bad_steps = bad_steps
        self.register_buffer("mask", torch.tensor(-torch.inf))

    def train_step(self, data, optim_wrapper):
        self.bad_steps -= 1
        if self.bad_steps >= 0:
            return {"loss": torch.tensor(torch.inf)}
        return super().train_step(data, optim_wrapper)


def test_skipped_steps_are_no_divergence_until_none_is_taken(toy_config, tmp_path):
    options = {"model.type": f"{__name__}.Skipping", "default_hooks.checkpoint": None}
    options |= {"train_dataloader.dataset.size": 34, "param_scheduler": None}
    assert train(toy_config, tmp_path / "a", {**options, "model.bad_steps": 49}).iter == 51
    with pytest.raises(UserError, match="the last 50 losses were not finite"):
        train(toy_config, tmp_path / "b", {**options, "model.bad_steps": 50})

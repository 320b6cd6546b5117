"""A resumed run's schedule follows a new length, and other changed settings are named."""

import pytest
import torch

from mmext.utils import UserError
from tests.engine import toy
from tests.engine.test_resuming import pytestmark  # noqa: F401
from tests.engine.test_runner import FLEXIBLE
from tests.engine.toy import train, weights
from tests.hooks.toy import read_log

WARM_UP = {"type": "LinearLR", "start_factor": 0.1, "by_epoch": False, "end": 2}
COSINE = {"type": "CosineAnnealingLR", "by_epoch": False}
NO_VALIDATION = {"val_cfg": None, "val_dataloader": None, "val_evaluator": None}
# Each gives the schedulers that one would write for a run of n iterations.
BY_ITERATION = {
    "cosine": lambda n: [WARM_UP, COSINE],
    "a literal end": lambda n: [WARM_UP, COSINE | {"begin": 2, "end": n, "T_max": n - 2}],
    "a literal T_max": lambda n: [COSINE | {"T_max": n, "eta_min_ratio": 0.1}],
    "a long warm-up": lambda n: [WARM_UP | {"end": 4}, COSINE],
    "poly": lambda n: [{"type": "PolyLR", "by_epoch": False, "end": n}],
    "linear decay": lambda n: [WARM_UP | {"start_factor": 1, "end_factor": 0.1, "end": n}],
    "one cycle": lambda n: [
        {"type": "OneCycleLR", "eta_max": 0.1, "total_steps": n, "by_epoch": False}
    ],
    "restarts": lambda n: [
        {"type": "CosineRestartLR", "periods": [2, n - 2], "restart_weights": [1, 0.5]}
        | {"eta_min": 0, "by_epoch": False}
    ],
    "steps": lambda n: [
        {"type": "StepLR", "step_size": 3, "gamma": 0.5, "by_epoch": False},
        {"type": "ExponentialLR", "gamma": 0.9, "by_epoch": False, "end": n},
        {"type": "ConstantLR", "factor": 0.5, "by_epoch": False, "end": 3},
    ],
    "momentum": lambda n: [{"type": "CosineAnnealingMomentum", "by_epoch": False, "eta_min": 0.5}],
}
BY_EPOCH = {
    "cosine": lambda n: [WARM_UP | {"end": 5}, {"type": "CosineAnnealingLR", "T_max": n}],
    "converted": lambda n: [
        {"type": "CosineAnnealingLR", "begin": 1, "end": n, "convert_to_iter_based": True}
    ],
    "milestones": lambda n: [WARM_UP, {"type": "MultiStepLR", "milestones": [1, 3], "end": n}],
}


def iterations(count, schedulers, interval=-1, **more):
    """By default only the last is saved, since saving is most of a toy run's time."""
    options = {**toy.BY_ITERATION, **NO_VALIDATION, "param_scheduler": schedulers, **more}
    options["default_hooks.checkpoint.interval"] = interval
    return options | {"train_cfg": options["train_cfg"] | {"max_iters": count}}


def epochs(count, schedulers, **more):
    options = {"train_cfg.max_epochs": count, "param_scheduler": schedulers, **more}
    return options | {"default_hooks.checkpoint": {"type": "CheckpointHook"}}


def rates(runner, start=0):
    """Each iteration's learning rate, and the betas at the end."""
    history = runner.message_hub.get_scalar("train/lr").data[0].tolist()
    return history[start:], [group["betas"] for group in runner.optim_wrapper.param_groups]


@pytest.mark.parametrize("schedule", BY_ITERATION.values(), ids=BY_ITERATION)
def test_more_iterations_get_the_rates_of_a_run_of_that_length(toy_config, tmp_path, schedule):
    train(toy_config, tmp_path / "a", iterations(4, schedule(4)))
    longer = train(toy_config, tmp_path / "b", iterations(8, schedule(4)), resume=tmp_path / "a")
    assert rates(longer, 4) == rates(train(toy_config, tmp_path, iterations(8, schedule(8))), 4)
    assert "from 4 to 8 iterations, and the schedule follows" in read_log(longer)


@pytest.mark.parametrize("schedule", BY_EPOCH.values(), ids=BY_EPOCH)
def test_more_epochs_get_the_rates_of_a_run_of_that_length(toy_config, tmp_path, schedule):
    train(toy_config, tmp_path / "a", epochs(2, schedule(2)))
    longer = train(toy_config, tmp_path / "b", epochs(4, schedule(2)), resume=tmp_path / "a")
    assert rates(longer, 6) == rates(train(toy_config, tmp_path, epochs(4, schedule(4))), 6)
    assert "from 2 to 4 epochs, and the schedule follows" in read_log(longer)


@pytest.mark.parametrize("kind", [{}, FLEXIBLE], ids=["plain", "flexible"])
def test_a_length_that_changes_again_and_again(toy_config, tmp_path, kind):
    schedule = BY_ITERATION["a literal end"]

    def run(name, count, written_for=4, start=False):
        options = iterations(count, schedule(written_for), 1 if name == "b" else -1, **kind)
        return train(toy_config, tmp_path / name, options, resume=start and tmp_path / start)

    run("a", 4)
    longer = run("b", 9, start="a/iter_4.pth")
    same = run("c", 9, start="b/iter_6.pth")
    assert weights(same) == weights(longer)
    assert "length went" not in read_log(same)
    assert "and ignores" not in read_log(same)
    assert rates(run("d", 7, start="b/iter_5.pth"), 5) == rates(run("e", 7, written_for=7), 5)
    assert "9 to 5 iterations, but 9 are done" in read_log(run("f", 5, start="b/iter_9.pth"))


def test_a_schedule_that_was_extended_by_hand_is_taken_as_it_is(toy_config, tmp_path):
    train(toy_config, tmp_path / "a", iterations(4, [COSINE | {"end": 4}]))
    both = iterations(8, [COSINE | {"end": 4}, WARM_UP | {"begin": 4, "end": 8}])
    longer = train(toy_config, tmp_path / "b", both, resume=tmp_path / "a")
    assert rates(longer, 4) == rates(train(toy_config, tmp_path, both), 4)


@pytest.mark.parametrize("others", [[COSINE], [WARM_UP, COSINE]], ids=["a type", "an entry"])
def test_other_schedulers_do_not_get_the_checkpoints_states(toy_config, tmp_path, others):
    train(toy_config, tmp_path / "a", iterations(4, [WARM_UP], 2))
    resumed = train(
        toy_config, tmp_path / "b", iterations(4, others), resume=tmp_path / "a/iter_2.pth"
    )
    assert rates(resumed, 2) == rates(train(toy_config, tmp_path, iterations(4, others)), 2)
    assert "param_scheduler has other entries" in read_log(resumed)


def test_what_a_plateau_took_off_stays_off(toy_config, tmp_path):
    schedulers = [*toy.PLATEAU["param_scheduler"], COSINE]
    train(toy_config, tmp_path / "a", epochs(3, schedulers))
    longer = train(toy_config, tmp_path / "b", epochs(5, schedulers), resume=tmp_path / "a")
    unbroken = train(toy_config, tmp_path, epochs(5, schedulers))
    assert rates(longer, 9)[0] == pytest.approx(rates(unbroken, 9)[0], rel=1e-12)


def test_settings_that_a_resumed_run_ignores_are_named(toy_config, tmp_path):
    unbroken = train(toy_config, tmp_path)
    options = {"optim_wrapper.optimizer.lr": 0.5, "optim_wrapper.optimizer.weight_decay": 0.2}
    options["param_scheduler.1.gamma"] = 0.1
    resumed = train(toy_config, tmp_path / "b", options, resume=tmp_path / "epoch_1.pth")
    assert weights(resumed) == weights(unbroken)
    assert (
        "ignores optim_wrapper.optimizer.lr=0.5 (kept: 0.05); optim_wrapper.optimizer.weight_decay="
        "0.2 (kept: 0.01); param_scheduler.1.gamma=0.1 (kept: 0.7). "
    ) in read_log(resumed)


@pytest.mark.parametrize("kind", [{}, FLEXIBLE], ids=["plain", "flexible"])
def test_another_optimiser_is_named(toy_config, tmp_path, kind):
    train(toy_config, tmp_path, {"train_cfg.max_epochs": 1})
    checkpoint = torch.load(path := tmp_path / "epoch_1.pth", weights_only=True)
    checkpoint["meta"]["cfg"] = "optim_wrapper = dict(optimizer=dict(type='torch.optim.AdamW'))"
    torch.save(checkpoint, path)

    def resume(key, value):
        options = {**kind, f"optim_wrapper.{key}": value, "train_cfg.max_epochs": 1}
        return read_log(train(toy_config, tmp_path / str(len(value)), options, resume=path))

    with pytest.raises(UserError, match=r"is AdamW, and the config's is SGD, .* load_from="):
        resume("optimizer.type", "SGD")
    with pytest.raises(UserError, match=r"1 parameter group\(s\), and the config's has 6"):
        resume("paramwise_cfg", {"bias_lr_mult": 2})
    assert "config's is Adam, which takes over its state" in resume("optimizer.type", "Adam")
    assert "optimiser is" not in resume("optimizer.type", "AdamW")

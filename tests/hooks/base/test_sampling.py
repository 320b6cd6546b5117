"""What both hooks promise: their place in the order, valid settings, and no lasting trace."""

import pytest
import torch

from mmext.hooks import OpAccuracyHook, OpProfilerHook
from mmext.ops.runtime import observers
from mmext.utils import UserError
from tests.hooks.toy import Toy, make_runner, read_log, read_records


def both(profiler=(), accuracy=()):
    return [
        {
            "type": "mmext.OpProfilerHook",
            "interval": 2,
            "warmup": 0,
            "torch_interval": 0,
            **dict(profiler),
        },
        {"type": "mmext.OpAccuracyHook", "interval": 4, **dict(accuracy)},
    ]


@pytest.mark.parametrize(
    ("hooks", "order"),
    [
        (both(), ["OpAccuracyHook", "OpProfilerHook", "LoggerHook"]),
        (
            both({"priority": "HIGHEST"}, {"priority": 95}),
            ["OpProfilerHook", "LoggerHook", "OpAccuracyHook"],
        ),
        (both({"priority": 30}), ["OpProfilerHook", "OpAccuracyHook", "LoggerHook"]),
    ],
)
def test_priority_is_honoured(tmp_path, hooks, order):
    runner = make_runner(tmp_path, hooks)
    names = [type(hook).__name__ for hook in runner.hooks]
    assert [name for name in names if name in order] == order
    runner.train()


def test_a_hook_after_the_logger_says_so_at_the_start(tmp_path):
    runner = make_runner(tmp_path, both({"priority": "LOW"}))
    runner.train()
    before_training = read_log(runner).partition("Epoch(train)")[0]
    assert "OpProfilerHook (priority LOW 70) runs after LoggerHook" in before_training


def test_a_hook_that_sees_no_operator_says_so_once(tmp_path):
    model = Toy()
    model.first, model.second = torch.nn.Conv2d(2, 4, 1), torch.nn.Identity()
    model.head.overlap = lambda: 0
    runner = make_runner(tmp_path, both(accuracy={"torch_interval": 0}), model=model)
    runner.train()
    events = read_records(runner.log_dir, "events", kind="no_operator")
    assert [event["message"].partition(".")[0] for event in events] == [
        "OpAccuracyHook saw no operator at train iteration 1",
        "OpProfilerHook saw no operator at train iteration 1",
    ]


def test_only_sampled_steps_are_observed(tmp_path):
    model, observed = Toy(), []
    model.register_forward_hook(lambda *_: observed.append(bool(observers._observers)))
    make_runner(tmp_path, both(), model=model).train()
    assert observed == [True, False] * 3 + [True, False, True]


def test_a_step_that_raises_leaves_nothing_behind(tmp_path):
    model = Toy(fail_at=5)
    with pytest.raises(RuntimeError, match="the step failed"):
        make_runner(tmp_path, both(), model=model).train()
    assert observers._observers == ()
    assert "train_step" not in vars(model)


def test_a_step_that_was_replaced_on_the_instance_is_kept(tmp_path):
    model = Toy()
    step = model.train_step = lambda *args, **kwargs: Toy.train_step(model, *args, **kwargs)
    make_runner(tmp_path, both(), model=model).train()
    assert model.train_step is step


@pytest.mark.parametrize(
    ("hook", "settings", "message"),
    [
        (OpProfilerHook, {"interval": 0}, "OpProfilerHook: interval .* 1 or more, got 0"),
        (OpProfilerHook, {"interval": 2.5}, "whole number"),
        (OpProfilerHook, {"warmup": -1}, "warmup .* 0 or more"),
        (OpProfilerHook, {"trace": "a.json"}, "trace must be True or False"),
        (OpProfilerHook, {"trace": True, "torch_interval": 0}, "torch_interval=0 turns off"),
        (OpAccuracyHook, {"max_saved_mb": -1}, "max_saved_mb must be a finite number"),
        (OpAccuracyHook, {"interval": True}, "OpAccuracyHook: interval"),
        (OpAccuracyHook, {"max_calls": 0}, "max_calls"),
        (OpAccuracyHook, {"on_failure": "stop"}, "'warn' or 'raise', got 'stop'"),
        (OpAccuracyHook, {"thresholds": 1e-3}, "must map operator names"),
        (OpAccuracyHook, {"thresholds": {"nms": float("nan")}}, "threshold of nms"),
        (OpAccuracyHook, {"thresholds": {"nms": "1e-3"}}, "threshold of nms"),
    ],
)
def test_bad_settings_are_refused(hook, settings, message):
    with pytest.raises(UserError, match=message):
        hook(**settings)


def test_each_run_patches_the_runner_and_the_optimiser_and_gives_them_back(tmp_path):
    runner = make_runner(tmp_path, both(), epochs=1)
    runner.train()
    assert "call_hook" not in vars(runner)
    assert not {"backward", "step", "zero_grad"} & vars(runner.optim_wrapper).keys()
    runner.test()
    assert "call_hook" not in vars(runner)
    steps = read_records(runner.log_dir, "step_profile")
    assert {step["phase"] for step in steps if step["data_ms"]} == {"train", "val", "test"}

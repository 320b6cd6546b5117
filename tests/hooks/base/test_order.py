import re

import pytest
from mmengine.hooks import CheckpointHook, LoggerHook

from mmext.apis import find_config
from mmext.cli.main import main
from mmext.hooks import OpAccuracyHook, OpProfilerHook
from mmext.hooks.base.order import describe_order, misplacements
from tests.hooks.toy import hook_of, make_runner


def test_the_default_places_are_right(tmp_path):
    hooks = [OpProfilerHook(), OpAccuracyHook(on_failure="raise")]
    saver = {"checkpoint": {"type": "CheckpointHook", "by_epoch": False}}
    runner = make_runner(tmp_path, hooks, default_hooks=saver)
    assert [misplacements(hook, runner.hooks) for hook in hooks] == [[], []]


@pytest.mark.parametrize(
    ("priority", "shown"), [("low", "LOW 70"), (60, "BELOW_NORMAL 60"), (61, "61"), (59, None)]
)
def test_a_hook_after_the_logger(tmp_path, priority, shown):
    runner = make_runner(tmp_path, [{"type": "mmext.OpProfilerHook", "priority": priority}])
    messages = misplacements(hook_of(runner, OpProfilerHook), runner.hooks)
    assert len(messages) == (shown is not None)
    for message in messages:
        assert f"OpProfilerHook (priority {shown}) runs after LoggerHook" in message
        assert "under 60, such as its default, 'ABOVE_NORMAL'" in message


def test_the_remedy_for_a_logger_that_was_moved_up():
    logger, hook = LoggerHook(), OpProfilerHook()
    logger.priority = "HIGHEST"
    [message] = misplacements(hook, [logger, hook])
    assert "Give LoggerHook a priority above 40" in message


@pytest.mark.parametrize(
    ("by_epoch", "on_failure", "harmed"),
    [(False, "raise", True), (True, "raise", False), (False, "warn", False)],
)
def test_a_check_after_the_checkpoint(by_epoch, on_failure, harmed):
    hook = OpAccuracyHook(on_failure=on_failure)
    messages = misplacements(hook, [CheckpointHook(by_epoch=by_epoch), hook])
    assert ["spoilt weights are saved" in message for message in messages] == [True] * harmed


def test_a_check_after_mmdetections_loss_check():
    from mmdet.engine.hooks import CheckInvalidLossHook

    hooks = [CheckInvalidLossHook(), OpProfilerHook(), OpAccuracyHook()]
    assert misplacements(hooks[1], hooks) == []
    assert "before its origin is named" in misplacements(hooks[2], hooks)[0]


def test_the_same_hook_twice():
    first, second = OpProfilerHook(), OpProfilerHook()
    assert misplacements(first, [first, second]) == []
    assert "more than once" in misplacements(second, [first, second])[0]
    assert "more than once" in misplacements(first, [first, first])[0]


def test_the_listing_agrees_with_mmengines(tmp_path):
    runner = make_runner(tmp_path, [{"type": "mmext.OpProfilerHook", "priority": 65}])
    words = re.compile(r"\w+Hook|(?:before|after)_\w+")
    assert words.findall(describe_order(runner.hooks)) == words.findall(runner.get_hooks_info())


def shown(capsys, config, *options):
    assert main(["train", str(config), "--show-hooks", *options]) == 0
    return capsys.readouterr().out


def test_show_hooks_needs_no_data_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MMEXT_DATA", "nowhere")
    config = find_config("s2anet/s2anet_r18_hituav.py")
    assert "Warning" not in shown(capsys, config)
    moved = "custom_hooks.0.priority=65"
    output = shown(capsys, config, "--cfg-options", moved)
    stage = output.split("after_train_iter\n")[1].split("\n\n")[0]
    assert "   60  BELOW_NORMAL  LoggerHook\n   65                OpProfilerHook\n" in stage
    assert "Warning: OpProfilerHook (priority 65) runs after LoggerHook" in output
    assert not list(tmp_path.iterdir())


def test_show_hooks_on_a_stock_config(tmp_path, capsys):
    config = tmp_path / "stock.py"
    config.write_text("_base_ = 'mmdet::yolox/yolox_s_8xb8-300e_coco.py'")
    output = shown(capsys, config)
    assert "   48                YOLOXModeSwitchHook" in output
    assert "   50  NORMAL        DetVisualizationHook" in output

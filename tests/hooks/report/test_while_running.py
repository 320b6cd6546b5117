"""What can be seen of a run before it ends: the page, and TensorBoard's scalars."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from mmengine import Config
from mmengine.hooks import Hook
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mmext.engine.components import use_mmext_hooks
from mmext.hooks import OpAccuracyHook, OpProfilerHook
from mmext.hooks.base import reporting_hook
from mmext.hooks.report.run import read_run
from tests.hooks.report.runs import call, step, write_run
from tests.hooks.toy import make_runner, read_log, read_records


class Clock(Hook):
    """Makes each iteration last 100 s, and reads the page after it."""

    priority = "LOWEST"

    def __init__(self, monkeypatch):
        self.now, self.pages = 0.0, []
        monkeypatch.setattr(reporting_hook, "time", SimpleNamespace(monotonic=lambda: self.now))

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.now += 100

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        path = Path(runner.log_dir, "op_report.html")
        self.pages.append(path.read_text("utf-8") if path.exists() else "")


def profiler(**settings):
    return OpProfilerHook(**{"interval": 1, "warmup": 0, "torch_interval": 0, **settings})


def test_the_page_is_redrawn_every_few_minutes(tmp_path, monkeypatch):
    clock = Clock(monkeypatch)
    make_runner(tmp_path, [profiler(), OpAccuracyHook(report=False), clock], epochs=2).train()
    drawn = [re.findall(r"Drawn at iteration (\d) of 6", text) for text in clock.pages]
    assert drawn == [[], ["2"], ["2"], ["4"], ["4"], ["6"]]
    assert "Means of 4 sampled iterations" in clock.pages[3]


@pytest.mark.parametrize(
    ("seconds", "report", "tries"), [(0, True, 3), (2, True, 1), (0, False, 0)]
)
def test_slow_drawing_is_rarer_and_its_failure_stops_nothing(
    tmp_path, monkeypatch, seconds, report, tries
):
    def render(runs, going):
        clock.now += seconds
        raise ValueError("the chart broke")

    clock = Clock(monkeypatch)
    monkeypatch.setattr("mmext.hooks.report.page.render", render)
    runner = make_runner(tmp_path, [profiler(report=report), clock])
    runner.train()
    assert read_log(runner).count(" of 6: the chart broke") == tries


def test_a_redrawing_reads_only_what_is_new(tmp_path):
    write_run(tmp_path, op_profile=[call(1)], step_profile=[step(1), step(2, step_ms=30.0)])
    path = tmp_path / "step_profile.jsonl"
    whole = path.read_bytes()
    path.write_bytes(whole[:-20])
    run = read_run(tmp_path)
    first = whole.index(b"\n")
    path.write_bytes(b"x" * first + whole[first:])
    write_run(tmp_path, op_profile=[call(2, ms=4.0)])
    run.read_new_lines()
    timing = run.timings["train"]
    assert (timing.iterations, timing.step_ms, timing.operators()) == (2, 20.0, {"conv": 3.0})


def test_tensorboard_has_each_validation_at_its_training_step(tmp_path):
    runner = make_runner(
        tmp_path,
        [OpProfilerHook(torch_interval=0)],
        train_cfg={"by_epoch": False, "max_iters": 6, "val_interval": 2},
        log_processor={"by_epoch": False, "log_with_hierarchy": True},
        visualizer={
            "type": "Visualizer",
            "name": tmp_path.name,
            "vis_backends": [{"type": "TensorboardVisBackend"}],
        },
    )
    runner.train()
    events = EventAccumulator(str(Path(runner.log_dir, "vis_data"))).Reload()
    assert [(e.step, e.value) for e in events.Scalars("val/toy/images")] == [(2, 6), (4, 6), (6, 6)]
    times = events.Scalars("val/deform_conv2d_ms")
    assert [event.step for event in times] == [2, 4, 6]
    for event in times:
        wanted = {"op": "deform_conv2d", "phase": "val"}
        calls = read_records(runner.log_dir, "op_profile", **wanted)
        own = sum(line["ms"] for line in calls if line["train_iter"] == event.step)
        assert event.value == pytest.approx(own)
    losses = [line["loss"] for line in read_records(runner.log_dir, "losses")]
    assert events.Scalars("train/loss")[-1].value == pytest.approx(sum(losses) / 6)


@pytest.mark.parametrize(
    ("loop", "logger", "by_epoch"),
    [
        ("IterBasedTrainLoop", {}, False),
        ("IterBasedTrainLoop", {"log_metric_by_epoch": True}, True),
        ("EpochBasedTrainLoop", {}, None),
    ],
)
def test_the_commands_log_by_iteration_without_the_hooks_too(loop, logger, by_epoch):
    hooks = {"logger": {"type": "LoggerHook", **logger}}
    config = Config({"train_cfg": {"type": loop}, "default_hooks": hooks})
    use_mmext_hooks(config)
    assert config.default_hooks.logger.get("log_metric_by_epoch") is by_epoch

import pickle
import uuid
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.dataset import default_collate
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

from mmext.hooks.layer_tree import roll_up
from mmext.hooks.op_profiler import advice, layer_trials, transform_times
from mmext.hooks.op_profiler.advice import Adviser, Pace
from mmext.hooks.op_profiler.layer_trials import Form
from mmext.hooks.op_profiler.stragglers import find_straggler
from mmext.hooks.op_profiler.transform_times import TransformClock
from tests.hooks.op_profiler.pipelines import Images, Noise, Slow
from tests.hooks.toy import Toy, read_log, read_records
from tests.support.forked import forked_ranks

PROFILER = {"type": "mmext.OpProfilerHook", "interval": 1, "torch_interval": 0}
SPAWNED = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)


def train(folder, hooks, loader, train_cfg=None, **settings):
    torch.manual_seed(0)
    runner = Runner(
        Toy(),
        str(folder),
        train_dataloader=DataLoader(Images(), 2, collate_fn=default_collate, **loader),
        train_cfg=train_cfg or {"by_epoch": True, "max_epochs": 2},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.01}},
        custom_hooks=[dict(hook) for hook in hooks],
        randomness={"seed": 0},
        experiment_name=uuid.uuid4().hex,
        **settings,
    )
    runner.train()
    return runner


@pytest.mark.parametrize(
    "loader", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}, SPAWNED]
)
def test_a_slow_transform_is_named_and_the_data_stay_the_same(tmp_path, loader):
    runner = train(tmp_path / "on", [PROFILER], loader)
    records = read_records(runner.log_dir, "transform_profile")
    assert [(r["position"], r["transform"]) for r in records] == [
        *enumerate(["Noise", "Slow", "keep"])
    ]
    slow = records[1]
    assert (slow["batch_size"], slow["workers"]) == (2, loader.get("num_workers", 0))
    assert 6 <= slow["calls"] <= 12
    assert slow["ms"] >= 20 * slow["calls"]
    assert "The slowest transform is Slow" in read_log(runner)
    assert type(runner.train_dataloader.dataset.pipeline.transforms) is list
    forked = {key: value for key, value in loader.items() if value != "spawn"}
    plain = train(tmp_path / "off", [], forked)
    assert all(map(torch.equal, runner.model.parameters(), plain.model.parameters()))


def test_workers_that_started_before_the_hooks_are_explained(tmp_path):
    runner = train(tmp_path, [PROFILER], {"num_workers": 2}, {"by_epoch": False, "max_iters": 3})
    assert not read_records(runner.log_dir, "transform_profile")
    assert "No transform was timed" in read_log(runner)


def test_a_mosaic_is_not_charged_for_the_images_that_it_loads(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(transform_times, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def load(results):
        now[0] += 0.005
        return results

    def mosaic(results):
        now[0] += 0.002
        return [inner[0] for _ in range(3)]

    inner = Images()
    inner.pipeline.transforms = [load]
    outer = SimpleNamespace(dataset=inner, pipeline=[mosaic])
    with ExitStack() as patches:
        clock = TransformClock(SimpleNamespace(dataset=outer), patches)
        for step in outer.pipeline:
            step(inner[0])
    assert clock.per_batch() == pytest.approx({(0, "load"): 20, (1, "mosaic"): 2})


def test_a_timed_pipeline_keeps_its_transforms():
    images = Images()
    with ExitStack() as patches:
        TransformClock(SimpleNamespace(dataset=images), patches)
        copy = pickle.loads(pickle.dumps(images))
        assert [type(step) for step in copy.pipeline.transforms[:2]] == [Noise, Slow]
        images.pipeline.transforms.append(lambda results: {"added": True})
        assert images[0] == {"added": True}


@pytest.mark.parametrize("cores", [1, 2])
def test_the_verdict_ends_with_advice_that_the_machine_allows(tmp_path, monkeypatch, cores):
    monkeypatch.setattr(advice, "usable_cores", lambda: cores)
    monkeypatch.setattr(advice, "_LEAST_GAIN", 0.001)
    runner = train(tmp_path, [PROFILER], {})
    records = read_records(runner.log_dir, "advice", setting="loader workers")
    log = read_log(runner)
    assert ("No core is free" in log) == (cores == 1)
    assert len(records) == cores - 1
    for record in records:
        assert record["config"].startswith("train_dataloader.num_workers=1 ")
        assert f"{record['config']} would save about {record['gain']:.0%}" in log


def test_advice_that_fails_does_not_end_training(tmp_path, monkeypatch):
    monkeypatch.setattr(Adviser, "advise", lambda *_: torch.empty(2**58))
    runner = train(tmp_path, [{**PROFILER, "report": False}], {})
    assert "No advice was made: RuntimeError" in read_log(runner)


@pytest.fixture
def advise(monkeypatch):
    """Advice on a step of 100 ms, by setting. A trial saves 12 ms by layout and 30 by precision."""

    def run(*, load=0, workers=0, cores=8, fast_bfloat16=False, peak=0, backbone=None, **cfg):
        settings = {"frozen_stages": 1, "with_cp": False, "init_cfg": None, **(backbone or {})}
        parts = {name: nn.Conv2d(1, 1, 1) for name in ("conv1", "layer1", "layer2")}
        model = nn.ModuleDict({"backbone": nn.ModuleDict(parts)})
        vars(model.backbone).update(settings)
        parts["layer2"].with_cp = settings["with_cp"]
        times = {"conv1": (2, 4), "layer1": (7, 14), "layer2": (20, 53)}
        tree = roll_up(
            {"layer": f"backbone.{name}", "direction": direction, "ms": ms}
            for name, pair in times.items()
            for direction, ms in zip(("forward", "backward"), pair, strict=True)
        )
        runner = SimpleNamespace(
            model=model,
            world_size=1,
            cfg=Config({"model": {"backbone": settings}, **cfg}),
            optim_wrapper=OptimWrapper(torch.optim.SGD(model.parameters(), lr=1)),
        )
        monkeypatch.setattr(advice, "usable_cores", lambda: cores)
        monkeypatch.setattr(advice, "native_bfloat16", lambda: fast_bfloat16)
        monkeypatch.setattr(advice, "time_saved", lambda *args: 30 if args[-1].autocast else 12)
        found = Adviser(runner, torch.device("cpu")).advise(Pace(100, load, workers, 2), tree, peak)
        return [(one.config.split()[0].rpartition(".")[2], one.gain) for one in found]

    return run


UNFROZEN = {"frozen_stages": -1, "init_cfg": {"type": "Pretrained"}}
AMP = ("BFloat16OptimWrapper", 0.3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, []),
        ({"load": 300}, [("num_workers=3", 0.75)]),
        ({"load": 300, "cores": 2}, [("num_workers=1", 0.25)]),
        ({"load": 300, "cores": 1}, []),
        ({"load": 400, "workers": 2}, [("num_workers=4", 0.5)]),
        ({"load": 150, "workers": 2}, []),
        ({"fast_bfloat16": True}, [AMP]),
        # A faster step would only wait longer for its batch.
        ({"fast_bfloat16": True, "load": 200, "workers": 1, "cores": 2}, []),
        ({"runner_type": "mmext.Runner"}, [("channels_last=True", 0.12)]),
        ({"runner_type": "mmext.Runner", "channels_last": True}, []),
        ({"backbone": UNFROZEN}, [("frozen_stages=1", 0.18)]),
        ({"backbone": {"frozen_stages": -1}}, []),
        ({"backbone": {"with_cp": True}}, [("with_cp=False", 0.2)]),
        ({"backbone": {"with_cp": True}, "peak": 2**60}, []),
        (
            {
                "backbone": {**UNFROZEN, "with_cp": True},
                "fast_bfloat16": True,
                "runner_type": "mmext.Runner",
            },
            [AMP, ("with_cp=False", 0.2), ("frozen_stages=1", 0.18)],
        ),
    ],
)
def test_what_is_advised(advise, settings, expected):
    assert advise(**settings) == expected


def test_a_trial_has_the_runs_arithmetic_and_changes_nothing(monkeypatch):
    class Spy(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            y = super()._conv_forward(x, weight, bias)
            calls.append((tuple(x.shape), x.is_contiguous(), y.dtype))
            return y

    monkeypatch.setattr(layer_trials.Timer, "ms", lambda _: 4.0 if calls[-1][1] else 1.0)
    calls, model = [], nn.Sequential(Spy(16, 8, 3, stride=2, padding=1))
    flops = 3 * 2 * (2 * 5 * 5) * model[0].weight.numel()
    tree = roll_up([{"layer": "0", "ms": 40.0, "flops": flops}])
    state = torch.get_rng_state()
    forms = Form(False, None), Form(True, torch.bfloat16)
    assert layer_trials.time_saved(model, tree, 2, *forms) == 30
    shape = (2, 16, 10, 10)
    assert set(calls) == {(shape, True, torch.float32), (shape, False, torch.bfloat16)}
    assert model[0].weight.grad is None
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("late", "steps", "words"),
    [
        ((60, 0, 0), 20, "Rank 2 holds the others up: it waits for its batch"),
        ((0, 60, 0), 20, "Rank 2 holds the others up: it runs the forward pass"),
        ((0, 60, 0), 4, None),
        ((0, 0, 0), 20, None),
    ],
)
def test_a_straggler_is_told_from_noise(late, steps, words):
    times = np.random.default_rng(0).uniform(0.5, 1.5, (4, 20, 3)) * (5, 40, 150)
    times[2, :steps] += late
    event = find_straggler(times.tolist())
    assert event.message.startswith(words) if words else event is None


def test_a_late_rank_is_named_under_ddp(tmp_path):
    forked_ranks("-m", "tests.hooks.op_profiler.late_rank", tmp_path)
    [path] = tmp_path.glob("*/events.jsonl")
    [event] = read_records(path.parent, "events")
    assert (event["kind"], event["straggler"], event["phase"]) == ("straggler", 1, "train")
    assert event["late_ms"] > 75

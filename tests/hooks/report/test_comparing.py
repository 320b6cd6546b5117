"""What a comparison says of two runs: their settings, where they part, and their speed."""

import random

import pytest
import torch
from mmengine import Config
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement, InstanceData

from mmext.cli.main import main
from mmext.hooks import OpAccuracyHook, OpProfilerHook
from mmext.hooks.base.digests import batch_digest
from mmext.hooks.report.differences import differences, parting, slowdown
from mmext.hooks.report.run import read_run
from tests.hooks.report.runs import step, write_run
from tests.hooks.toy import make_runner, read_records


class Nudge(torch.nn.Module):
    """Changes a value by little more than rounding, in one pass of one step."""

    def __init__(self, direction, at):
        super().__init__()
        self.direction, self.at, self.steps = direction, at, 0

    def forward(self, x):
        self.steps += 1
        if self.steps == self.at and self.direction == "backward":
            x.register_hook(lambda grad: grad * 1.00001)
        return x * 1.00001 if (self.steps, self.direction) == (self.at, "forward") else x


class Chain(BaseModel):
    def __init__(self, direction=None, at=1):
        super().__init__()
        torch.manual_seed(0)
        convs = [torch.nn.Conv2d(2, 2, 1, bias=False) for _ in range(3)]
        self.body = torch.nn.Sequential(*convs[:2], Nudge(direction, at), convs[2])
        if direction == "weights":
            self.body[1].weight.data[0] += 1e-6

    def forward(self, inputs, mode):
        loss = self.body(inputs).square().mean()
        return {"loss": loss} if mode == "loss" else [{} for _ in inputs]


def train(folder, model, other_batch=None, **settings):
    batches = [{"inputs": torch.full((1, 2, 4, 4), float(n))} for n in range(1, 7)]
    if other_batch:
        batches[other_batch - 1]["inputs"] += 1
    hooks = [
        OpProfilerHook(warmup=100, report=False),
        OpAccuracyHook(update_interval=2, report=False),
    ]
    make_runner(folder, hooks, epochs=1, model=model, batches=batches, **settings).train()
    return read_run(folder)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    config = Config({"model": {"depth": 18, "necks": [{"width": 8}]}, "work_dir": "a"})
    return train(tmp_path_factory.mktemp("clean"), Chain(), cfg=config)


def test_equal_runs_do_not_part(clean, tmp_path):
    run = train(tmp_path, Chain())
    assert parting(clean, run) == ["Batches and losses are equal in all 6 iterations in common."]
    assert not torch.nn.modules.module._global_forward_hooks
    assert [line["iter"] for line in read_records(run.folder, "losses")] == [1, 2, 3, 4, 5, 6]
    assert run.validation.latest == {"toy/images": 6}
    assert [one.middle for one in run.validation.bins.series("toy/images")] == [6]


@pytest.mark.parametrize(
    ("fault", "iteration", "cause"),
    [
        ({"direction": "weights"}, 1, "the weights already differ, first in body.1."),
        ({"direction": "forward"}, 1, "the first layer whose output differs is body.2."),
        ({"direction": "backward"}, 1, "going back, is body.1.weight's."),
        ({"direction": "forward", "at": 4}, 4, "The losses of iteration 4 are "),
        ({"direction": "backward", "at": 3}, 3, "in the norm of its gradient."),
    ],
)
def test_a_planted_difference_is_found(clean, tmp_path, fault, iteration, cause):
    sentences = parting(clean, train(tmp_path, Chain(**fault)))
    assert sentences[0] == f"The runs part at iteration {iteration}."
    assert cause in sentences[1]


@pytest.mark.parametrize("iteration", [1, 3])
def test_other_data_is_named_and_no_layer_is_blamed(clean, tmp_path, iteration):
    sentences = parting(clean, train(tmp_path, Chain(), other_batch=iteration))
    assert sentences[1] == f"The batches of iteration {iteration} differ."
    assert "body" not in " ".join(sentences)


def test_a_batchs_digest_has_its_labels_and_not_its_layout():
    def digest(image, x):
        objects = InstanceData(bboxes=torch.tensor([[x, 0, 4, 4]]), labels=torch.tensor([1]))
        sample = BaseDataElement(gt_instances=objects, ignored=InstanceData(bboxes=torch.ones(0)))
        return batch_digest({"inputs": image, "data_samples": [sample]})

    image = torch.arange(3 * 64 * 64.0).view(1, 3, 64, 64).bfloat16()
    assert digest(image, 0) == digest(image.contiguous(memory_format=torch.channels_last), 0)
    assert len({digest(image, 0), digest(image, 1), digest(image.flip(-1), 0)}) == 3


def test_a_later_parting_is_placed_by_the_layers_updates_on_any_rank(tmp_path):
    def run(name, factor):
        for rank, off in (0, 1), (1, factor):
            at = [{"iter": i, "phase": "train"} for i in range(1, 10)]
            losses = [{**a, "batch": 0, "loss": off if a["iter"] > 5 else 1} for a in at]
            updates = [
                {**a, "layer": layer, "weight_norm": off**power if a["iter"] > 5 else 1}
                for a in at[::4]
                for layer, power in (("neck", 1), ("head", 2))
            ]
            write_run(tmp_path / name, rank, losses=losses, layer_updates=updates)
        return read_run(tmp_path / name)

    first, _, layer = parting(run("a", 1), run("b", 1.001))
    assert first == "The runs part at iteration 6 on rank 1."
    assert layer.startswith("At iteration 9")
    assert "head is furthest apart: by 2.0e-03" in layer


def test_settings_are_compared_and_no_config_is_run(clean, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    config = Config({"model": {"depth": 18, "necks": [{"width": 9}]}, "work_dir": "b", "amp": True})
    run = train(tmp_path, Chain(), cfg=config, randomness={"seed": 1})
    monkeypatch.undo()
    assert differences(clean, run) == [
        ("Data", "seed", "0", "1"),
        ("Versions", "torch", torch.__version__, "2.99.0"),
        ("Config", "amp", "not set", "True"),
        ("Config", "model.necks.0.width", "8", "9"),
    ]
    saved = list(tmp_path.rglob("*.py"))
    assert saved
    for path in saved:
        path.write_text("raise SystemExit('The config was run.')")
    assert main(["report", str(clean.folder), str(tmp_path)]) == 0
    assert "Config: model.necks.0.width is 8 in A and 9 in B." in capsys.readouterr().out


def timed(folder, times, data_ms=0.0):
    steps = [step(i, step_ms=ms, data_ms=data_ms) for i, ms in enumerate(times, start=1)]
    return write_run(folder, step_profile=steps)


STEADY = [99.0, 101.0] * 5


@pytest.mark.parametrize(
    ("times", "data_ms", "status", "words"),
    [
        ([ms + 20 for ms in STEADY], 0, 1, "is over the limit of 10% more"),
        (STEADY, 20, 1, "is over the limit"),
        ([ms + 8 for ms in STEADY], 0, 0, "is within the limit"),
        ([*STEADY, 2600.0], 0, 0, "is within the noise of the limit"),
        ([2600.0] * 4, 0, 1, "needs 5 timed train iterations"),
    ],
)
def test_fail_if_slower(tmp_path, capsys, monkeypatch, times, data_ms, status, words):
    monkeypatch.setattr("mmext.hooks.report.page.render", lambda runs, parting: "")
    folders = timed(tmp_path / "a", STEADY), timed(tmp_path / "b", times, data_ms)
    assert main(["report", *map(str, folders), "--fail-if-slower", "10"]) == status
    assert words in "".join(capsys.readouterr())
    assert (folders[1] / "op_comparison.html").exists()


def test_noise_alone_seldom_fails_and_a_slowdown_does(tmp_path):
    draw = random.Random(0)

    def run(name, mean):
        return read_run(timed(tmp_path / name, [draw.gauss(mean, 10) for _ in range(30)]))

    usual = [run(f"usual{n}", 100) for n in range(20)]
    slow = run("slow", 120)
    assert sum(slowdown(a, b, 0)[0] for a in usual for b in usual) <= 4
    assert all(slowdown(a, slow, 0)[0] for a in usual)

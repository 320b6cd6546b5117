"""A user's operator, as docs/how_to/adding_an_operator.md shows it."""

import re
from pathlib import Path

import pytest
import torch

from mmext.cli.main import main
from mmext.ops.runtime import registry
from tests.hooks.toy import Toy, make_runner, read_records

MANUAL = Path(__file__).parents[2] / "docs" / "how_to" / "adding_an_operator.md"


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(registry, "_SPECS", dict(registry._SPECS))
    (code,) = re.findall(
        r"```python\n# my_ops.py\n(import torch\n.*?)```", MANUAL.read_text(), re.DOTALL
    )
    assert len(code.splitlines()) <= 20
    names = {}
    exec(code, names)
    model = Toy()
    model.first = torch.nn.Sequential(model.first, names["Swish"]())
    return model


def test_it_is_timed_and_checked(tmp_path, model):
    hooks = [{"type": "mmext.OpProfilerHook"}, {"type": "mmext.OpAccuracyHook"}]
    runner = make_runner(tmp_path, hooks, model=model)
    runner.train()
    (timed,) = read_records(runner.log_dir, "op_profile", op="swish", phase="train")
    (checked,) = read_records(runner.log_dir, "op_accuracy", op="swish", phase="train")
    assert (timed["layer"], timed["bytes"]) == ("first.1", 2 * 4 * 512)
    assert checked["passed"]


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_its_fault_is_saved_and_its_reference_passes_gradients(
    tmp_path, model, monkeypatch, factor
):
    # The first check passes. A NaN is then found before the next.
    hooks = [{"type": "mmext.OpAccuracyHook", "on_failure": "fallback", "interval": 4}]
    runner = make_runner(tmp_path, hooks, model=model)
    monkeypatch.setattr(
        torch.nn.functional, "silu", lambda x: x * x.sigmoid() * (factor**runner.iter)
    )
    weights = []
    model.register_forward_hook(lambda *_: weights.append(model.first[0].weight.detach().clone()))
    runner.train()
    (event,) = read_records(runner.log_dir, "events", kind="op_mismatch")
    assert (event["op"], event["iter"]) == ("swish", 5 if factor > 1 else 2)
    assert not torch.equal(weights[5], weights[6])
    assert weights[6].isfinite().all()
    assert main(["replay", str(Path(runner.log_dir, event["replay"]))]) == 1

"""The function and the command that write the page."""

import random
import re

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot

from mmext.cli.main import main
from mmext.hooks import OpAccuracyHook, OpProfilerHook
from mmext.hooks.report import write_report
from mmext.utils import UserError
from tests.hooks.report.runs import call, check, event, layer, score, step, write_run
from tests.hooks.toy import make_runner, read_log


def test_the_command_on_a_real_run(tmp_path, capsys):
    runner = make_runner(tmp_path, [OpProfilerHook(interval=1), OpAccuracyHook(interval=2)])
    runner.train()
    capsys.readouterr()
    page = tmp_path / runner.timestamp / "op_report.html"
    page.unlink(missing_ok=True)
    assert main(["report", str(tmp_path)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"Took {runner.timestamp}, the only log folder with records in {tmp_path}.",
        f"The report is {page}",
    ]
    text = page.read_text(encoding="utf-8")
    for words in [
        "<title>second backward: ",
        "Time by layer in training",
        "Operators by layer in training",
        "per validation iteration",
        "Operator checks",
    ]:
        assert words in text
    bottleneck = re.search(r"<h1>(The bottleneck is .*?,)", text)[1]
    assert bottleneck in read_log(runner)


def test_a_comparison_does_not_replace_a_runs_own_page(tmp_path):
    first, second = (write_run(tmp_path / name, events=[event(1, "stopped")]) for name in "ab")
    assert write_report([first, second]) == second / "op_comparison.html"
    out = tmp_path / "new" / "page.html"
    assert main(["report", str(first), str(second), "--out", str(out)]) == 0
    assert out.read_bytes() == (second / "op_comparison.html").read_bytes()
    assert not list(tmp_path.glob("*/op_report.html"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent", "There is nothing at absent"),
        ("run run/events.jsonl", "There is no folder at run/events.jsonl"),
        ("empty", "There are no records"),
        ("run --fail-if-slower 5", "compares two runs"),
        ("run run --fail-if-slower -5", "fail_if_slower must be"),
        ("run run --fail-if-slower 5", "needs both runs to have timed"),
        ("run --out run/events.jsonl", "name a .html file"),
        ("run --out run/events.jsonl/page.html", "Name another with --out"),
    ],
)
def test_each_mistake_is_named(tmp_path, monkeypatch, capsys, words, message):
    write_run(tmp_path / "run", events=[event(1, "stopped")])
    write_run(tmp_path / "empty")
    monkeypatch.chdir(tmp_path)
    assert main(["report", *words.split()]) == 1
    assert message in capsys.readouterr().err.partition("mmext report: error: ")[2]


@pytest.mark.parametrize("folders", [[], ["a", "b", "c"], "ab"])
def test_folders_are_a_list_of_one_or_two(folders):
    with pytest.raises(UserError, match=r"one folder or of two|a list of folders"):
        write_report(folders)


def test_it_neither_follows_nor_changes_global_state(tmp_path):
    write_run(tmp_path, op_profile=[call(1), call(2)], op_accuracy=[check(1)])
    plain = write_report([tmp_path]).read_bytes()

    def state():
        # Reading the backend would choose one.
        settings = dict(dict.items(matplotlib.rcParams))
        generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        return settings, pyplot.get_fignums(), generators, torch.get_rng_state().tolist()

    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "savefig.bbox": "tight"}):
        before = state()
        assert write_report([tmp_path]).read_bytes() == plain
        assert state() == before


ODD = {
    "no time": {
        "op_profile": [
            call(i, ms=0.0, step_ms=0.0, io_efficiency=None, compute_efficiency=None)
            for i in (1, 2)
        ]
    },
    "no arithmetic": {"op_profile": [call(1, flops=0, compute_efficiency=0.0, layer=None)]},
    "no operator": {"step_profile": [step(1, operators_ms=0.0, phase="test")]},
    "no step": {"op_profile": [call(2)], "step_profile": [step(1, phase="val")]},
    "empty layers": {
        "step_profile": [step(1)],
        "layer_profile": [layer(1, name, 0.0, flops=None, type=None) for name in ("", "a.b")],
        "memory_profile": [{"iter": 1, "phase": "train"}],
        "losses": [{"iter": 1, "phase": "train", "loss": None, "batch": 0}],
    },
    "no numbers": {"model_accuracy": [score(1, mAP=None)]},
    "far errors": {"op_accuracy": [check(i, error=e) for i, e in enumerate([1e-300, 1e300, None])]},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ODD)
def test_sparse_and_extreme_records_are_drawn(tmp_path, name):
    odd = write_run(tmp_path / "odd", **ODD[name])
    usual = write_run(tmp_path / "usual", op_profile=[call(1, bytes=0)])
    for folders in [odd], [odd, usual], [usual, odd]:
        text = write_report(folders).read_text(encoding="utf-8")
        assert "<h1>" in text
        assert not re.search(r"\b(nan|None)\b", text)

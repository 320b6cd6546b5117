"""What train and test print, on a terminal and into a pipe."""

import io
import logging
import re
import shlex
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from mmengine.hooks import Hook
from mmengine.logging import MMLogger

from mmext.cli.main import main
from mmext.utils.progress import step_progress
from mmext.workflows.console import open_console
from tests.engine import toy
from tests.hooks.toy import read_log

MARKUP = "[/bold] [red]:ship:"


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def text(self):
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self.getvalue())

    def lines(self):
        """Those that stay on the screen."""
        lines = [line.rpartition("\r")[2] for line in self.text().split("\n")]
        return [line for line in lines if line and not line.rstrip().endswith(" left")]


class Warns(Hook):
    def after_train_iter(self, runner, **_):
        runner.logger.warning(f"{MARKUP}\x1b[2J")
        print(MARKUP, flush=True)


@pytest.fixture
def terminal(monkeypatch, tmp_path):
    """Call it in the test, since pytest puts its own stream back after the fixtures."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(toy.Points, "metainfo", {}, raising=False)  # MMEngine would warn.
    toy.write_config(tmp_path)

    def attach(stream="stdout"):
        monkeypatch.setattr(sys, stream, Terminal())
        return getattr(sys, stream)

    return attach


def command(*words):
    # A run of the same name would otherwise wait for the next second.
    name = f"experiment_name={uuid.uuid4().hex}"
    with toy.quick_runners():
        assert main([*words, "--cfg-options", name]) == 0


def test_training_is_brief_and_its_next_command_works(terminal):
    screen, folder = terminal(), f"-my run's {MARKUP[8:]}"
    with toy.quick_runners():
        assert main(["train", "toy.py", f"--work-dir={folder}"]) == 0
    lines = screen.lines()
    labels = [line.split()[0] for line in lines]
    assert labels == [
        *("Model:", "Data:", "Device:", "Log:", "Validation", "Validation", "Validation"),
        *("Checkpoint:", "Log:", "Next:"),
    ]
    assert lines[0].endswith("Net, 49 parameters")
    assert lines[1].endswith("6 images, and 5 to validate on")
    assert lines[-3].endswith(f"{folder}/epoch_3.pth")
    assert re.search(r"Training .* 9/9 loss \d\S* +\d+:\d\d:\d\d left", screen.text())

    screen = terminal()
    command(*shlex.split(lines[-1])[2:])
    assert "Testing" in screen.text()
    assert f"from {folder}/epoch_3.pth" in screen.lines()[0]
    assert screen.lines()[5] == "toy/count: 5.0000"
    assert len(screen.lines()) == 7


def test_the_log_and_the_weights_are_those_of_a_pipe(terminal, capsys):
    piped = toy.train("toy.py", "run")
    assert "Hooks will be executed" in capsys.readouterr().out
    handlers = MMLogger.callHandlers
    terminal()
    brief = toy.train("toy.py", "nur")
    logs = [re.sub(r"[\da-f.]+|run|nur", "", read_log(runner)) for runner in (piped, brief)]
    # The line on the patches so far gains the console's.
    first, second = ([one for one in log.splitlines() if " so r:" not in one] for log in logs)
    assert first == second
    assert toy.weights(brief) == toy.weights(piped)
    assert list(map(type, brief.hooks)) == list(map(type, piped.hooks))
    assert MMLogger.callHandlers is handlers


def test_verbose_gives_mmengines_output(terminal):
    screen = terminal()
    command("train", "toy.py", "--verbose")
    assert "Hooks will be executed" in screen.text()
    assert " left" not in screen.text()
    assert screen.lines()[-1].endswith("mmext test work_dirs/toy/toy.py work_dirs/toy")


def test_warnings_are_shown_once_and_as_they_are(terminal):
    screen = terminal()
    hooks = [{"type": f"{__name__}.Warns"}]
    toy.train("toy.py", "run", {"custom_hooks": hooks, "lr": 1}, resume=True)
    assert screen.lines().count(f"Warning: {MARKUP}\\x1b[2J") == 1
    assert screen.lines().count(MARKUP) == 9
    assert screen.lines()[0].startswith("Warning: Nothing reads lr,")
    assert "starts afresh" in screen.lines()[1]


def test_a_resumed_run_says_so(terminal):
    toy.train("toy.py", "run", {"train_cfg.max_epochs": 1})
    screen = terminal()
    toy.train("toy.py", "run", resume=True)
    assert "resumed after iteration 3" in screen.text()
    assert re.search(r"Training .*? (\d)/9", screen.text())[1] == "3"


def test_a_failure_gives_the_terminal_back(terminal, monkeypatch):
    monkeypatch.setattr(Warns, "after_train_iter", lambda *_, **__: 1 / 0)
    screen = terminal()
    with pytest.raises(ZeroDivisionError):
        toy.train("toy.py", "run", {"custom_hooks": [{"type": f"{__name__}.Warns"}]})
    assert sys.stdout is screen
    assert screen.getvalue().rfind("\x1b[?25h") > screen.getvalue().rfind("\x1b[?25l") > 0


def test_other_ranks_draw_nothing_but_their_errors(terminal):
    screen = terminal()
    logger = MMLogger("rank 1", log_level="ERROR")  # As MMEngine sets their handlers.
    with open_console(verbose=False) as console, console.watching(SimpleNamespace(rank=1)):
        logger.warning("the same on each rank")
        logger.log(logging.ERROR, "only here")
    assert screen.text() == "Error: only here\n"


def test_steps_are_lines_in_a_pipe_and_a_spinner_on_a_terminal(terminal, capsys):
    def two_steps():
        with step_progress(2) as announce:
            announce("Tracing")
            announce(MARKUP)

    two_steps()
    assert capsys.readouterr().err == f"[1/2] Tracing\n[2/2] {MARKUP}\n"
    screen = terminal("stderr")
    two_steps()
    assert f"[2/2] {MARKUP} 0:00:0" in screen.text()


def test_the_saved_copy_of_a_pure_python_config_writes_dota_files(tiny_config, terminal):
    Path("base.py").write_text(tiny_config.read_text())
    Path("pure.py").write_text(
        "from mmengine.config import read_base\nfrom mmext.evaluation import DOTAMetric\n"
        "with read_base():\n    from .base import *\n"
        "test_evaluator = dict(type=DOTAMetric)\ntrain_cfg.max_epochs = 1\ndel custom_hooks[0]\n"
        "custom_hooks[0].update(report=True, interval=100)"
    )
    screen = terminal()
    assert main(["train", "pure.py"]) == 0
    assert re.fullmatch(r"Report: +work_dirs/pure/\w+/op_report\.html", screen.lines()[-2])
    assert screen.lines()[-1].endswith("mmext test pure.py work_dirs/pure")
    assert "Warning" not in screen.text()
    screen = terminal()
    command("test", "work_dirs/pure/pure.py", "work_dirs/pure", "--out", "results")
    assert len(list(Path("results").glob("Task1_*.txt"))) == 3
    for words in ("dota/mAP: ", "Detections: results", "errors.html"):
        assert words in screen.text()

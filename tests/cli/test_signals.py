"""How any command ends on Ctrl-C and on SIGTERM."""

import errno
import multiprocessing
import signal
import time

import pytest
from mmengine.config import Config
from mmengine.config import config as config_module

from mmext.cli.commands import report
from mmext.cli.main import main


@pytest.fixture
def command(monkeypatch):
    """Runs a function as the body of a command, and returns the exit status."""

    def run(body):
        monkeypatch.setattr(report, "run", lambda args: body())
        return main(["report", "folder"])

    before = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("SIGTERM was not handled"))
    outer = signal.getsignal(signal.SIGTERM)
    yield run
    assert signal.signal(signal.SIGTERM, before) is outer


def test_sigterm_cleans_up_and_a_second_one_does_not_stop_that(command, capsys):
    done = []

    def body():
        try:
            signal.raise_signal(signal.SIGTERM)
            done.append("work")
        finally:
            signal.raise_signal(signal.SIGTERM)
            done.append("clean-up")

    assert command(body) == 143
    assert done == ["clean-up"]
    assert capsys.readouterr().err == "mmext report: interrupted\n"


def test_ctrl_c_while_mmengine_formats_a_config(command, monkeypatch, capsys):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(config_module, "FormatCode", interrupt)
    assert command(lambda: Config({"interrupted": True}).pretty_text) == 130
    assert capsys.readouterr().err == "mmext report: interrupted\n"


def test_a_full_disk_is_one_line(command, capsys):
    def body():
        raise OSError(errno.ENOSPC, "No space left on device", "report.html")

    assert command(body) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("mmext report: error: There is no room to write report.html: No space")


def _wait(started):
    started.set()
    time.sleep(30)


def test_a_forked_worker_can_still_be_terminated(command):
    context = multiprocessing.get_context("fork")
    started = context.Event()
    worker = context.Process(target=_wait, args=(started,))

    def body():
        worker.start()
        started.wait()
        worker.terminate()
        worker.join()

    assert command(body) == 0
    assert worker.exitcode == -signal.SIGTERM

"""The machine that a part runs on: its device, its folder, and commands under one time limit."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from tests.gpu.report import CannotRun, Failure

ROOT = Path(__file__).parents[2]
_LAST_LINES = 10
_GRACE_SECONDS = 40  # torchrun gives its workers 30.


class CommandFailure(Failure):
    """The message has a command's last lines, and ``output`` all of them."""

    def __init__(self, message, output):
        super().__init__(message)
        self.output = output


class Box:
    """One part's view of the machine. Its folder starts empty, and ``log`` has all output."""

    def __init__(self, device, folder, variables, minutes):
        self.device, self.folder, self.variables, self.minutes = device, folder, variables, minutes
        self.rehearsal = device == "cpu"
        self.log = folder / "log.txt"
        self._deadline = time.monotonic() + 60 * minutes
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True)

    def require(self, *modules):
        if missing := [module for module in modules if find_spec(module) is None]:
            raise CannotRun(
                f"this Python lacks {', '.join(missing)}. Install that, or for OpenMMLab's "
                "packages copy here the folder that `make gpu-kit` writes"
            )

    def python(self, *words, under=(), **variables):
        """Run this Python, perhaps ``under`` another program, and return all that it printed."""
        command = [*under, sys.executable, *map(str, words)]
        limit = f"the part reached its limit of {self.minutes:g} minutes. --minutes raises it"
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise CannotRun(limit)
        with self.log.open("ab", buffering=0) as log:
            log.write(os.fsencode(f"\n$ {shlex.join(command)}\n"))
            start = log.tell()
            status = _run(command, log, {**self.variables, **variables}, seconds)
        output = self.log.read_bytes()[start:].decode(errors="replace")
        if status != 0:
            cause = limit if status is None else f"exit status {status}"
            lines = [line[:200] for line in output.splitlines() if line.strip()]
            raise CommandFailure("\n".join([cause, *lines[-_LAST_LINES:]]), output)
        return output

    def mmext(self, *words, python=(), **variables):
        """Run a command on the device. ``python`` has words that come first, such as torchrun's."""
        command = ["-m", "mmext.apis.cli", *words, "--device", self.device]
        return self.python(*python, *command, **variables)


def _run(command, log, variables, seconds):
    """The exit status, or None after ``seconds``. What the command has started ends with it."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    with subprocess.Popen(
        command, cwd=ROOT, env=variables, start_new_session=True, **streams
    ) as process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.returncode is None:
                _stop(process)


def _stop(process):
    """Ask first, since torchrun's workers have sessions of their own, and only it can end them."""
    os.killpg(process.pid, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def last_match(pattern, output):
    """The last match in a command's output. It is a failure if there is none."""
    if not (matches := re.findall(pattern, output, re.MULTILINE)):
        raise Failure(f"the command ended well, but printed nothing like {pattern!r}")
    return matches[-1]

"""Other libraries, each in a process of its own that is frozen between its turns."""

import importlib.util
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from mmext.utils import UserError

from .worker import wire
from .worker.job import Job
from .worker.libraries import LIBRARIES

_START_SECONDS = 300.0
# The worker's folder is loaded as a package by itself: its parents may be this environment's
# site-packages, which must not shadow the peer's.
_BOOTSTRAP = """
import importlib.util, sys
sys.path[:] = filter(None, sys.path)
spec = importlib.util.spec_from_file_location("mmext_worker", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module("mmext_worker.serving").serve()
"""


class NoTime(Exception):
    """Why a peer has no time for a job. ``status`` is one of :class:`Timing`'s."""

    def __init__(self, status: str, note: str) -> None:
        super().__init__(note)
        self.status, self.note = status, note


class Peer:
    """A worker. One that crashes or overruns is started again for the next job."""

    def __init__(self, name: str, python: str, device: torch.device) -> None:
        self.name, self.python, self.device = name, python, device
        self.version = ""
        self._process: Any = None
        self._log: IO[bytes]

    def start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - close() closes it.
        try:
            self._process = subprocess.Popen(
                [self.python, "-c", _BOOTSTRAP, Path(wire.__file__).with_name("__init__.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={**os.environ, "MMEXT_NO_AUTOLOAD": "1"},
                # The system ends a frozen group whose parent is killed.
                preexec_fn=os.setpgrp,
            )
        except OSError as error:
            self._log.close()
            raise NoTime("failed", f"{self.python}: {error.strerror}") from None
        started = self._ask(_START_SECONDS, do="start", name=self.name, device=str(self.device))
        self.version = started["version"]

    def load(self, job: Job, threads: int, limit: float) -> tuple[list[Tensor], float]:
        """Do a job once, and keep it for the turns. Returns its results and its seconds."""
        if self._process is None:
            self.start()
        calls = [
            [wire.from_torch(arg) if isinstance(arg, Tensor) else arg for arg in args]
            for args in job.calls
        ]
        options = {key: value for key, value in job.options.items() if key != "device"}
        sent = job._replace(calls=calls, options=options)
        answer = self._ask(limit, do="load", job=sent, threads=threads)
        return [torch.from_numpy(array.values) for array in answer["results"]], answer["seconds"]

    def turn(self, seconds: float, limit: float) -> float:
        return self._ask(seconds + limit, do="turn", seconds=seconds)["ms"]

    def close(self) -> None:
        if self._process is None:
            return
        self._signal(signal.SIGKILL)
        process, self._process = self._process, None
        process.wait()
        for stream in (process.stdin, process.stdout, self._log):
            with suppress(BrokenPipeError):
                stream.close()

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def _ask(self, limit: float, **request: Any) -> dict[str, Any]:
        self._signal(signal.SIGCONT)
        try:
            wire.send(self._process.stdin, request)
            if not select.select([self._process.stdout], [], [], limit)[0]:
                self.close()
                raise NoTime("too slow", f"stopped after {limit:g} s")
            answer = wire.receive(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise NoTime("crashed", self._last_words()) from None
        # OpenMP's threads spin for a while after their work, which would slow the next turn.
        self._signal(signal.SIGSTOP)
        if "status" in answer:
            raise NoTime(**answer)
        return answer

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode or 0
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        self.close()
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return ", after printing: ".join([str(cause), *lines[-1:]])


def _installed_here(name: str) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:
        return False
    if spec is None or spec.origin is None:
        return False
    return name != "mmcv" or any(Path(spec.origin).parent.glob("_ext*.so"))


def start_peers(
    named: Mapping[str, Any], look_here: bool, device: torch.device, stack: ExitStack
) -> tuple[list[Peer], dict[str, str]]:
    """The named peers and those of this environment, with a line about every known one."""
    if unknown := set(named) - set(LIBRARIES):
        raise UserError(f"--peer knows {', '.join(LIBRARIES)}, got {', '.join(sorted(unknown))}.")
    peers, lines = [], {}
    for name in LIBRARIES:
        if name == "release" and name not in named:
            continue
        if name not in named and not (look_here and _installed_here(name)):
            lines[name] = "not installed" if look_here else "left out"
            continue
        peer = Peer(name, os.path.expanduser(named.get(name, sys.executable)), device)
        stack.callback(peer.close)
        try:
            peer.start()
        except NoTime as error:
            if name in named:
                raise UserError(
                    f"The peer {name} did not start ({error}). --peer {name}=PYTHON must name "
                    f"Python 3.10 or later, with NumPy and a {name} that runs on {device}."
                ) from None
            lines[name] = f"did not start ({error})"
        else:
            peers.append(peer)
            lines[name] = peer.version
    return peers, lines

"""Other libraries, each in a worker process that is paused by SIGSTOP between its turns."""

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
from .worker.job import OpJob
from .worker.libraries import LIBRARIES

_START_SECONDS = 300.0
# The worker's folder is loaded as a package by itself: its parents may be this environment's
# site-packages, which must not shadow the peer's.
_BOOTSTRAP = """
import importlib.util, sys
sys.path[:] = filter(None, sys.path)
spec = importlib.util.spec_from_file_location("mmext_worker", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module("mmext_worker.server").serve()
"""


class PeerError(Exception):
    """Why a peer has no time for a job. ``status`` is one of :class:`Measurement`'s."""

    def __init__(self, status: str, note: str) -> None:
        super().__init__(note)
        self.status, self.note = status, note


class Peer:
    """A worker process. One that crashes or times out is restarted for the next job."""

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
                # In a group of its own, a stopped worker gets SIGHUP if this process is killed.
                preexec_fn=os.setpgrp,
            )
        except OSError as error:
            self._log.close()
            raise PeerError("failed", f"{self.python}: {error.strerror}") from None
        started = self._request(_START_SECONDS, do="start", name=self.name, device=str(self.device))
        self.version = started["version"]

    def load(self, job: OpJob, threads: int, limit: float) -> tuple[list[Tensor], float]:
        """Do a job once, and keep it for the turns. Returns its results and its seconds."""
        if self._process is None:
            self.start()
        calls = [
            [wire.from_torch(arg) if isinstance(arg, Tensor) else arg for arg in args]
            for args in job.calls
        ]
        options = {key: value for key, value in job.options.items() if key != "device"}
        sent = job._replace(calls=calls, options=options)
        answer = self._request(limit, do="load", job=sent, threads=threads)
        return [torch.from_numpy(array.values) for array in answer["results"]], answer["seconds"]

    def turn(self, seconds: float, limit: float) -> float:
        return self._request(seconds + limit, do="turn", seconds=seconds)["ms"]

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

    def _request(self, limit: float, **request: Any) -> dict[str, Any]:
        self._signal(signal.SIGCONT)
        try:
            wire.send(self._process.stdin, request)
            if not select.select([self._process.stdout], [], [], limit)[0]:
                self.close()
                raise PeerError("too slow", f"stopped after {limit:g} s")
            answer = wire.receive(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise PeerError("crashed", self._crash_message()) from None
        # OpenMP's threads spin for a while after their work, which would slow the next turn.
        self._signal(signal.SIGSTOP)
        if "status" in answer:
            raise PeerError(**answer)
        return answer

    def _crash_message(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode or 0
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        self.close()
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return ", after printing: ".join([str(cause), *lines[-1:]])


def _is_installed(name: str) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:
        return False
    if spec is None or spec.origin is None:
        return False
    return name != "mmcv" or any(Path(spec.origin).parent.glob("_ext*.so"))


def start_peers(
    named: Mapping[str, Any], find_local: bool, device: torch.device, stack: ExitStack
) -> tuple[list[Peer], dict[str, str]]:
    """The named peers and those of this environment, and each known peer's version or state."""
    if unknown := set(named) - set(LIBRARIES):
        raise UserError(f"--peer knows {', '.join(LIBRARIES)}, got {', '.join(sorted(unknown))}.")
    peers, lines = [], {}
    for name in LIBRARIES:
        if name == "release" and name not in named:
            continue
        if name not in named and not (find_local and _is_installed(name)):
            lines[name] = "not installed" if find_local else "left out"
            continue
        peer = Peer(name, os.path.expanduser(named.get(name, sys.executable)), device)
        stack.callback(peer.close)
        try:
            peer.start()
        except PeerError as error:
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

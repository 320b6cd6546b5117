"""Running compilers so that none outlives this process, and telling why one failed."""

import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple

from mmext.utils import UserError

# Runs a command beside a watcher, which ends their process group when its input closes. The system
# closes that however this process ends, also by SIGKILL, and the group has the compiler's children.
_WATCHED = 'exec 3<&0; (read _ <&3; kill -s TERM 0) & exec "$@" 3<&- </dev/null'
_CAUSE = re.compile(r"\b(error|fatal|undefined reference|cannot find|not found)\b", re.IGNORECASE)
_SHOWN_LINES, _SHOWN_COLUMNS = 4, 300


class Job(NamedTuple):
    command: list[str]
    remedy: str


def run_together(jobs: Iterable[Job]) -> list[str]:
    """Run all at once, and return what each printed. A failure ends the others."""
    with ExitStack() as stack:
        started = []
        for job in jobs:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            process = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHED, "sh", *job.command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            started.append((job, stack.enter_context(process), log))
        printed = []
        for job, process, log in started:
            status = process.wait()
            log.seek(0)
            printed.append(log.read())
            if status != 0:
                raise _failure(job, status, printed[-1])
    return printed


def _failure(job: Job, status: int, output: str) -> UserError:
    with tempfile.NamedTemporaryFile(
        "w", prefix="mmext-build-", suffix=".log", delete=False
    ) as log:
        log.write(f"{shlex.join(job.command)}\n{output}\nExit status: {status}\n")
    lines = output.splitlines()
    cause = list(filter(_CAUSE.search, lines))[:_SHOWN_LINES] or lines[-_SHOWN_LINES:]
    return UserError(
        "\n".join(
            [
                f"mmext could not build its operators: {job.command[0]} exited with {status}.",
                *(f"  {line[:_SHOWN_COLUMNS]}" for line in cause),
                f"{job.remedy} The full log is {log.name}",
            ]
        )
    )

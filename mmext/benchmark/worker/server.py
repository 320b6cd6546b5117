"""The worker's loop: it answers each message on its input with one on its output."""

import os
import re
import sys
import time
from typing import Any

from .job import OpJob, Run, flatten, time_calls
from .libraries import LIBRARIES, Unsupported
from .wire import receive, send

# How MMCV, torch and Paddle say that a device or a type has no kernel.
_NO_KERNEL = re.compile(
    r"implementation for device \S+ not found|not implemented for '\w+'|kernel .* is not registered"
)


class _Worker:
    library: Any
    run: Run

    def start(self, name: str, device: str) -> dict[str, Any]:
        self.library = LIBRARIES[name](device)
        return {"version": self.library.version}

    def load(self, job: list[Any], threads: int) -> dict[str, Any]:
        self.run = self.library.prepare(OpJob(*job), threads)
        start = time.perf_counter()
        result = self.run()
        self.library.wait()
        seconds = time.perf_counter() - start
        return {"seconds": seconds, "results": self.library.export(flatten(result))}

    def turn(self, seconds: float) -> dict[str, Any]:
        return {"ms": time_calls(self.run, self.library.wait, seconds)}


def serve() -> None:
    # Whatever the peer prints must not get among the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    worker = _Worker()
    while True:
        try:
            request = receive(sys.stdin.buffer)
        except EOFError:
            return
        try:
            answer = getattr(worker, request.pop("do"))(**request)
        except Unsupported as error:
            answer = {"status": "lacks", "note": str(error)}
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            if found := _NO_KERNEL.search(first_line):
                answer = {"status": "lacks", "note": found[0]}
            else:
                answer = {"status": "failed", "note": f"{type(error).__name__}: {first_line}"}
        send(answers, answer)

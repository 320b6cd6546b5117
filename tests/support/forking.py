"""Python programs in processes of their own, which need not wait for torch's import.

Each is forked from a server that has imported some libraries, but nothing of OpenMMLab's, and no
more of mmext than Python's start-up does. They share the server's hash seed. A test of start-up
itself, or of a variable that is read by then, needs ``subprocess``.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_SECONDS = 600


class ForkServer:
    def __init__(self, modules, environment):
        # This file's folder stays off the path, where `docs` or `utils` could hide a package.
        code = "import runpy, sys; runpy.run_path(sys.argv[1])['_serve'](sys.argv[2:])"
        self._process = subprocess.Popen(
            [sys.executable, "-c", code, __file__, *modules],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def close(self):
        # It may never see the end of its input, which a data loader's worker can hold open.
        with self._process:
            self._process.kill()

    def run(self, *programs, cwd):
        """Run programs side by side, and return the status and the output of each.

        A program is the words after ``python``, and its whole environment. Once one has failed,
        the others are killed, since they may be waiting for it.
        """
        with tempfile.TemporaryDirectory() as folder:
            outputs = [Path(folder, str(index)) for index in range(len(programs))]
            jobs = [
                (list(map(str, words)), environment, str(cwd), str(output))
                for (words, environment), output in zip(programs, outputs, strict=True)
            ]
            for output in outputs:
                output.touch()
            print(json.dumps(jobs), file=self._process.stdin, flush=True)
            answer = self._process.stdout.readline()
            assert answer, f"The fork server ended with status {self._process.wait()}."
            texts = [output.read_text(errors="replace") for output in outputs]
        return list(zip(json.loads(answer), texts, strict=True))


def _serve(modules):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    assert not {"mmcv", "mmdet", "mmengine", "mmext.ops"} & sys.modules.keys()
    # A collection would otherwise walk through all of torch's objects, and so copy their pages.
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        statuses = {}
        for job in json.loads(line):
            if (child := os.fork()) == 0:
                _run_in_child(*job)
            statuses[child] = None
        while None in statuses.values():
            ended, status = os.wait()
            statuses[ended] = os.waitstatus_to_exitcode(status)
            if status:
                for other in (pid for pid in statuses if statuses[pid] is None):
                    os.kill(other, signal.SIGKILL)
        print(json.dumps([*statuses.values()]), file=answers, flush=True)
    os._exit(0)


def _run_in_child(words, environment, cwd, output):
    """Run one program and exit as Python would, but without its slow teardown of modules."""
    status = 1
    try:
        signal.alarm(_SECONDS)
        with open(os.devnull) as nothing, open(output, "a") as file:
            for stream, source in enumerate((nothing, file, file)):
                os.dup2(source.fileno(), stream)
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(environment)
        # As in a new process, a program that sets no seed must not repeat itself.
        sys.modules["torch"].seed()
        importlib.import_module("numpy.random").seed()
        _execute(words)
        status = 0
    except SystemExit as end:
        if isinstance(end.code, int | None):
            status = int(end.code or 0)
        else:
            print(end.code, file=sys.stderr)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _execute(words):
    match words:
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case ["-m", module, *rest]:
            sys.argv, sys.path[0] = [module, *rest], os.getcwd()
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv, sys.path[0] = words, str(Path(script).resolve().parent)
            runpy.run_path(script, run_name="__main__")

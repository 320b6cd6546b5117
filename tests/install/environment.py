"""A user's environment: a Python of its own, a folder to work in, and nothing of the checkout."""

import os
import shlex
import subprocess
import time
from pathlib import Path

OLDEST_TORCH = "2.7"
NEWEST_TORCH = "2.14.1"


def run(*command, cwd=None, env=None, status=0):
    """Run a command, insist on its exit status, and return what it printed."""
    words = list(map(str, command))
    start = time.perf_counter()
    done = subprocess.run(
        words, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    print(f"{time.perf_counter() - start:5.0f} s  {shlex.join(words)}", flush=True)
    if status is not None and done.returncode != status:
        raise AssertionError(
            f"{shlex.join(words)} exited with {done.returncode}:\n{done.stdout[-6000:]}"
        )
    return done.stdout


class Environment:
    """``prefix`` is left for venv or conda to make."""

    def __init__(self, folder: Path):
        self.prefix = folder / "env"
        self.cache = folder / "cache"
        self.work = folder / "a project"
        self.work.mkdir()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "MMEXT_"))}
        self.variables = inherited | {
            "PATH": f"{self.prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "MMEXT_CACHE": str(self.cache),
            "FORCE_CUDA": "0",  # `make check-cuda` builds those kernels.
        }

    def run(self, program, *arguments, status=0):
        """By its full path, so that no program from elsewhere can stand in for a missing one."""
        path = self.prefix / "bin" / program
        return run(path, *arguments, cwd=self.work, env=self.variables, status=status)

    def pip_install(self, *arguments):
        # Most installed modules are never imported, so compiling them all would only cost time.
        self.run("pip", "install", "--no-compile", *arguments)

    def probe(self, *arguments):
        """Run a function of ``probes.py`` in this Python, and return its last line."""
        script = Path(__file__).with_name("probes.py")
        return self.run("python", "-I", script, *arguments).splitlines()[-1]

    @property
    def site(self) -> Path:
        return next(self.prefix.glob("lib/python3.*/site-packages")).resolve()

    def break_libgl(self):
        """Put an empty libGL first on the loader's path, so that this is a server without one."""
        folder = self.prefix / "no-libgl"
        folder.mkdir()
        (folder / "libGL.so.1").touch()
        paths = [str(folder), self.variables.get("LD_LIBRARY_PATH")]
        self.variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))

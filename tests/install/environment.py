"""A user's environment: a Python of its own, a folder to work in, and nothing of the checkout."""

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OLDEST_TORCH = "2.4"
_PINS = (ROOT / "requirements-newest.txt").read_text()
NEWEST_TORCH = re.findall(r"torch==(\S+)", _PINS)[0].removesuffix(".0")
# They would steer a build, or show it a compiler.
BUILD_SETTINGS = ("PYTHON", "MMEXT_", "CXX", "LDFLAGS", "CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_")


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


def conda_create(prefix, *packages):
    channel = ["--override-channels", "--channel", "conda-forge"]
    run(os.environ["CONDA"], "create", "--yes", "--quiet", "--prefix", prefix, *channel, *packages)
    return prefix


class Environment:
    """``prefix`` is left for ``create`` or conda to make."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.prefix = folder / "env"
        self.cache = folder / "cache"
        self.work = folder / "a project"
        self.work.mkdir()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(BUILD_SETTINGS)}
        self.variables = inherited | {
            "PATH": f"{self.prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "MMEXT_CACHE": str(self.cache),
            "FORCE_CUDA": "0",  # `make check-cuda` builds those kernels.
        }

    def create(self, python, torch):
        """A virtual environment with pip and torch. uv links torch's gigabytes from its cache."""
        base = conda_create(self.folder / "python", f"python={python}")
        self.uv("venv", "--seed", "--python", base / "bin" / "python", self.prefix)
        self.uv_install(f"torch=={torch}")

    def uv(self, *arguments):
        uv = Path(sys.executable).with_name("uv")
        return run(uv, *arguments, cwd=self.work, env=self.variables)

    def uv_install(self, *arguments):
        self.uv("pip", "install", "--python", self.prefix / "bin" / "python", *arguments)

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

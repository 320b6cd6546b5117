"""Running commands as a user does, in processes of their own."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*words, succeeds=True):
    """Run Python with no display and no GPU, and return all that it printed."""
    return _run([sys.executable, *words], succeeds)


def environment(**variables):
    """This process's, with no display, no GPU and one thread."""
    # MMEXT_MEND is left in it by any test that has read a config.
    env = {k: v for k, v in os.environ.items() if "DISPLAY" not in k and k != "MMEXT_MEND"}
    env.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    return env | variables


def _run(command, succeeds, **variables):
    done = subprocess.run(
        list(map(str, command)),
        cwd=ROOT,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert (done.returncode == 0) == succeeds, done.stdout[-5000:]
    return done.stdout


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def dist_script(name, *words):
    """Run one of tools/dist_*.sh with this environment's torchrun."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    place = {"NNODES": "1", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1", "PORT": str(free_port())}
    return _run([ROOT / "tools" / name, *words], True, PATH=path, **place)

"""Running commands as a user does, in processes of their own."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*words, succeeds=True):
    """Run Python with no display and no GPU, and return all that it printed."""
    env = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
    env.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=ROOT,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert (done.returncode == 0) == succeeds, done.stdout[-5000:]
    return done.stdout


def torchrun(*words, succeeds=True):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    place = ["--master-addr", "127.0.0.1", "--master-port", port, "--nproc-per-node", 2]
    launch = ["-m", "torch.distributed.run", *place]
    return python(*launch, *words, "--launcher", "pytorch", succeeds=succeeds)

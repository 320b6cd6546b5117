"""Running Python as tests/apis/processes.py does, but some seconds sooner. See forking.py."""

import atexit
import functools
import os
import socket
import sys
from pathlib import Path

from tests.forking import ForkServer

_ROOT = Path(__file__).parents[1]
_PRELOADED = [
    "torch",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "cv2",
    "matplotlib.pyplot",
    "scipy.io",
    "scipy.optimize",
    "tests.formatting",
]


def _environment(**variables):
    # MMEXT_MEND is left in this process by any test that has read a config.
    kept = {k: v for k, v in os.environ.items() if "DISPLAY" not in k and k != "MMEXT_MEND"}
    kept.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    if sys.platform == "linux":
        kept["GLOO_SOCKET_IFNAME"] = "lo"
    return kept | variables


@functools.cache
def _server():
    server = ForkServer(_PRELOADED, _environment())
    atexit.register(server.close)
    return server


def forked(*words, cwd=_ROOT, succeeds=True):
    """Run Python with no display and no GPU, and return all that it printed."""
    ((status, output),) = _server().run((words, _environment()), cwd=cwd)
    assert (status == 0) == succeeds, f"Status {status}:\n{output[-5000:]}"
    return output


def forked_ranks(*words):
    """Run Python twice at once, with the variables that torchrun would set."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    world = _environment(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    world.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    programs = [(words, {**world, "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    ends = _server().run(*programs, cwd=_ROOT)
    assert not any(status for status, _ in ends), "\n".join(output[-3000:] for _, output in ends)

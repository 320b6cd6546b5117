"""Running Python as tests/support/processes.py does, but some seconds sooner. See forking.py."""

import atexit
import functools

from tests.support.forking import ForkServer
from tests.support.processes import ROOT, environment, free_port

_PRELOADED = [
    "torch",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "cv2",
    "matplotlib.pyplot",
    "scipy.io",
    "scipy.optimize",
    "tests.support.formatting",
]


@functools.cache
def _server():
    server = ForkServer(_PRELOADED, environment())
    atexit.register(server.close)
    return server


def forked(*words, cwd=ROOT, succeeds=True):
    """Run Python with no display and no GPU, and return all that it printed."""
    ((status, output),) = _server().run((words, environment()), cwd=cwd)
    assert (status == 0) == succeeds, f"Status {status}:\n{output[-5000:]}"
    return output


def forked_ranks(*words):
    """Run Python twice at once, with the variables that torchrun would set."""
    world = environment(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    world.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    programs = [(words, {**world, "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    ends = _server().run(*programs, cwd=ROOT)
    assert not any(status for status, _ in ends), "\n".join(output[-3000:] for _, output in ends)

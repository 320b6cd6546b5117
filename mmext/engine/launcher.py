"""A process's tie to the torchrun that started it. This imports nothing heavy."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def end_with_torchrun() -> None:
    """Have Linux kill this process when torchrun dies, if torchrun started it.

    torchrun gives each process a session of its own and cannot pass SIGKILL on. They would train
    on unseen, and write into the work folder beside the run that resumes them.
    """
    if sys.platform == "linux" and "TORCHELASTIC_RUN_ID" in os.environ:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

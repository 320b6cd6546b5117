"""The most memory that a call holds at once, above what was held before it."""

import ctypes
import re
from pathlib import Path

import torch

from .worker.job import Run, flatten


def peak_memory(run: Run, device: torch.device) -> tuple[int | None, int | None]:
    """Measure a call's peak in bytes, and that peak without the size of its results.

    On the CPU it is the process's resident memory, which also sees what kernels allocate without
    torch. That takes Linux and glibc; elsewhere both figures are ``None``.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        results = run()
        peak = torch.cuda.max_memory_allocated(device) - before
    else:
        try:
            # Freed memory that malloc still holds would be reused unseen.
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        except (AttributeError, OSError):
            return None, None
        before = _status("VmRSS")
        results = run()
        peak = max(_status("VmHWM") - before, 0)
    return peak, max(peak - sum(tensor.nbytes for tensor in flatten(results)), 0)


def _status(name: str) -> int:
    (kilobytes,) = re.findall(rf"^{name}:\s+(\d+) kB", Path("/proc/self/status").read_text(), re.M)
    return int(kilobytes) * 1024

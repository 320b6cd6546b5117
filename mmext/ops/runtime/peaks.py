"""A device's bandwidth and arithmetic rate, each measured when it is first needed.

The operands are constants, so no random numbers are drawn. Each thread count has its own peaks.
"""

import functools
import math
from collections.abc import Callable

import torch

from .timer import Timer

# Smaller copies only time the call itself, and larger ones are already outside most caches.
_LEAST_BYTES, _MOST_BYTES = 1 << 12, 1 << 27
_RUNS, _BUDGET_MS = 8, 50.0


def peak_bandwidth(device: str, size: int) -> float:
    """Bytes read and written per second, by a copy that moves about ``size`` bytes in all."""
    size = min(max(size, _LEAST_BYTES), _MOST_BYTES)
    return _copy_rate(torch.device(device), 1 << round(math.log2(size)), torch.get_num_threads())


def peak_flops(device: str, dtype: str | None) -> float:
    """Operations per second of a dense product, counting a multiply-add as two."""
    place, threads = torch.device(device), torch.get_num_threads()
    if dtype == "float64":
        return _product_rate(place, torch.float64, threads)
    rate = _product_rate(place, torch.float32, threads)
    # Kernels may widen half precision to float32, so the faster of the two is the limit.
    if dtype == "bfloat16" or (dtype == "float16" and place.type != "cpu"):
        rate = max(rate, _product_rate(place, getattr(torch, dtype), threads))
    return rate


def forget_peaks() -> None:
    """Have each peak measured again when it is next needed."""
    _copy_rate.cache_clear()
    _product_rate.cache_clear()


@functools.cache
def _copy_rate(device: torch.device, size: int, threads: int) -> float:
    source = torch.ones(size // 8, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    return size / _best_seconds(lambda: target.copy_(source), device)


@functools.cache
def _product_rate(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    rows, width = (1024, 256) if device.type == "cpu" else (4096, 4096)
    left = torch.ones(rows, width, dtype=dtype, device=device)
    right = torch.ones(width, width, dtype=dtype, device=device)
    with torch.autocast(device.type, enabled=False):
        seconds = _best_seconds(lambda: left @ right, device)
        if device.type == "cpu":
            # The same product goes to oneDNN as a 1x1 convolution, which on some CPUs is much
            # faster than the BLAS.
            image = left.view(1, 32, -1, width).permute(0, 3, 1, 2)
            filters = right.view(width, width, 1, 1)
            seconds = min(seconds, _best_seconds(lambda: torch.conv2d(image, filters), device))
    return 2 * rows * width * width / seconds


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    # The first run pays for page faults and for the choice of a kernel, so there are at least two.
    while len(times) < 2 or (len(times) < _RUNS and sum(times) < _BUDGET_MS):
        timer = Timer(device, kind="peak")
        timer.mark()
        work()
        timer.mark()
        times.append(timer.ms())
    return max(min(times), 1e-6) / 1e3

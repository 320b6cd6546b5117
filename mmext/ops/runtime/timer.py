"""Timing a block of work on a CPU or a GPU, with no wait until the time is read."""

import time
from collections.abc import Hashable
from typing import Any

import torch

# A GPU's clock is near this. The margin also covers one that is half as fast again.
_CYCLES_PER_SECOND = 2e9
_MARGIN = 2
_LONGEST_HOLD = 1e-3  # Seconds.

# How long the host last took to launch each kind of work.
_launch_seconds: dict[Hashable, float] = {}


class Timer:
    """The time between two calls of :meth:`mark`. On CUDA, :meth:`ms` waits for two events.

    An idle GPU would pass the first event at once, and then wait for Python to launch the work.
    So with a ``kind``, a kernel that only spins holds the stream ahead of that event, for longer
    than the launches took the last time. The work then runs back to back. This has not run on a
    GPU.

    Args:
        device: Where the work runs.
        kind: Any key for work that takes the host about as long to launch each time.
    """

    def __init__(self, device: torch.device, kind: Hashable | None = None) -> None:
        self._device, self._kind = device, kind
        self._clock: list[float] = []
        self._events: list[Any] = []
        self._hold: Any = None  # The event ahead of the spinning kernel.
        self._delayed = False

    def mark(self) -> None:
        self._clock.append(time.perf_counter())
        if self._device.type != "cuda":
            return
        with torch.cuda.device(self._device):
            starting = not self._events
            # A CUDA graph that is being captured would record the spinning kernel.
            if starting and self._kind is not None and not torch.cuda.is_current_stream_capturing():
                self._hold = _event()
                needed = _MARGIN * _launch_seconds.get(self._kind, _LONGEST_HOLD)
                torch.cuda._sleep(int(min(needed, _LONGEST_HOLD) * _CYCLES_PER_SECOND))
            self._events.append(_event())
            if not starting and self._hold is not None:
                _launch_seconds[self._kind] = time.perf_counter() - self._clock[0]
                self._delayed = not self._hold.query()

    def ms(self) -> float:
        if self._device.type != "cuda":
            return (self._clock[1] - self._clock[0]) * 1e3
        start, end = self._events
        end.synchronize()
        return start.elapsed_time(end)

    def delay_ms(self) -> float:
        """The spinning kernel's time if the GPU was busy, and 0 if it would have been idle."""
        if not self._delayed:
            return 0.0
        self._events[0].synchronize()
        return self._hold.elapsed_time(self._events[0])


def _event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event

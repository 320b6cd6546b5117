"""Choosing which of a step's operator calls to check."""

from collections import Counter

Kernel = tuple[str, str]  # An operator's name and a direction.


class CallSampler:
    """Chooses a few of each kernel's calls in a step, and other ones in the next step.

    A step makes its calls in much the same order each time, so the choices are spread evenly over
    the last step's count and move on by one. That reaches every layer and every pyramid level.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._round = 0
        self._calls: Counter[Kernel] = Counter()
        self._chosen: dict[Kernel, set[int]] = {}

    def next_step(self) -> None:
        self._chosen = {
            kernel: {(self._round + k * count // self._limit) % count for k in range(self._limit)}
            for kernel, count in self._calls.items()
            if count > self._limit
        }
        self._calls.clear()
        self._round += 1

    def takes(self, kernel: Kernel) -> bool:
        index = self._calls[kernel]
        self._calls[kernel] += 1
        return index in self._chosen.get(kernel, range(self._limit))

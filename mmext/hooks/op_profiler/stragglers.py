"""Finding the rank that the others wait for."""

from collections.abc import Sequence

import numpy as np

from ..base.journal import Event

# A rank straggles if it is late by this share of an iteration and this many milliseconds, in most
# of this many timed iterations or more.
_LATE_SHARE, _LATE_MS, _LEAST_STEPS = 0.2, 10.0, 8
# Data comes first: if a loss sums over the ranks, the others wait for it in their forward pass.
_PARTS = {
    "waits for its batch": "Look at its machine's disk and its loader's cores.",
    "runs the forward pass": "Look for other work on its device, and for larger images or more "
    "objects in its share of the data.",
}


def find_straggler(ranks: Sequence[Sequence[Sequence[float]]]) -> Event | None:
    """Judge each rank's timed iterations, given as ``(data_ms, forward_ms, step_ms)``.

    Whole steps tell nothing, since every rank's ends with the slowest one's gradients.
    """
    times = np.array(ranks)
    if len(times) < 2 or times.shape[1] < _LEAST_STEPS:
        return None
    iteration = np.median(times[..., 0] + times[..., 2])
    for column, (doing, remedy) in enumerate(_PARTS.items()):
        part = times[..., column]
        rank = int(np.median(part, axis=1).argmax())
        others = np.median(np.delete(part, rank, axis=0), axis=0)
        if np.quantile(part[rank] - others, 0.25) > max(_LATE_SHARE * iteration, _LATE_MS):
            own, usual = np.median(part[rank]), np.median(others)
            message = (
                f"Rank {rank} holds the others up: it {doing} for {own:.0f} ms of a "
                f"{iteration:.0f} ms iteration, and they for {usual:.0f} ms. {remedy}"
            )
            return Event(
                "straggler", message, {"straggler": rank, "late_ms": round(own - usual, 1)}
            )
    return None

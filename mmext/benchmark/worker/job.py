"""One piece of work, and the timing of it. mmext and its peers are timed by this same code."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

Run = Callable[[], Any]

# A GPU is synchronised once in this many seconds, as in a model, and not after each call.
_BATCH_SECONDS = 1e-3
GRADIENT_PERIOD = 17


class OpJob(NamedTuple):
    """Calls of one of ``mmext.ops``' functions.

    ``passes`` is ``'forward'``, ``'backward'`` or ``'both'``. ``leaves`` are the positions of the
    arguments that get a gradient, and only a job of one call has any.
    """

    operator: str
    calls: list[Any]
    options: dict[str, Any]
    passes: str = "forward"
    leaves: tuple[int, ...] = ()


def flatten(result: Any) -> list[Any]:
    """The tensors of a result, however it nests them."""
    if isinstance(result, list | tuple):
        return [tensor for part in result for tensor in flatten(part)]
    return [result]


def grad_output_of(steps: Any) -> Any:
    """The ``grad_output`` for element indices modulo ``GRADIENT_PERIOD``.

    Its values are eighths, which are exact in every dtype, so all libraries get the same one.
    """
    return (steps - 7) / 8


def make_torch_run(function: Callable[..., Any], job: OpJob) -> Run:
    """A function that does the job once. It returns the results, and then the gradients."""
    import torch

    options = job.options
    if job.passes == "forward":
        return lambda: [function(*args, **options) for args in job.calls]

    args = list(job.calls[0])
    for index in job.leaves:
        args[index] = args[index].detach().requires_grad_()
    leaves = [args[index] for index in job.leaves]
    outputs = [out for out in flatten(function(*args, **options)) if out.requires_grad]
    grads = []
    for out in outputs:
        steps = torch.arange(out.numel(), dtype=torch.int32, device=out.device)
        grads.append(
            grad_output_of(torch.empty_like(out).copy_(steps.view(out.shape) % GRADIENT_PERIOD))
        )
    if job.passes == "backward":
        return lambda: torch.autograd.grad(outputs, leaves, grads, retain_graph=True)

    def both() -> Any:
        fresh = [out for out in flatten(function(*args, **options)) if out.requires_grad]
        return fresh, torch.autograd.grad(fresh, leaves, grads)

    return both


def time_calls(run: Run, wait: Run, seconds: float) -> float:
    """The median milliseconds of a call, over a burst of at least one call and ``seconds``."""
    times: list[float] = []
    calls, end = 1, time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        times.append((time.perf_counter() - start) / calls)
        calls = max(1, int(_BATCH_SECONDS / times[-1]))
    return statistics.median(times) * 1e3

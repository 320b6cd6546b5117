"""The one place that every operator call passes, and that tells the observers.

For mmext's operators the place is ``Route`` in ``runtime/dispatch.py``. With no observer it costs
one check.

The list is global to the process, because CUDA backward passes run on other threads.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..spec import OpSpec
from .timer import Timer


@dataclass
class OpCall:
    """A finished call. ``outputs`` is a tuple even where the operator returns one tensor.

    An observer that assigns other ``outputs`` changes what the caller gets.
    """

    spec: OpSpec
    args: tuple[Any, ...]
    outputs: tuple[Tensor, ...]
    timer: Timer


Observer = Callable[[OpCall], None]

# Replaced whole on each change, so that a call on another thread can read it without the lock.
_observers: tuple[Observer, ...] = ()
_observing = False
_lock = threading.Lock()
_thread = threading.local()
# The name under which torch.profiler shows an observed kernel.
KERNEL_RANGE = "observed kernel"


def is_observing() -> bool:
    return _observing


def set_observing(on: bool) -> None:
    """Whether mmext's own operators tell the observers. Subscribing and unsubscribing set it."""
    global _observing
    _observing = on


def subscribe(observer: Observer) -> None:
    """Call ``observer`` after every operator call from now on. This is idempotent."""
    global _observers
    with _lock:
        if observer not in _observers:
            _observers = (*_observers, observer)
        set_observing(True)


def unsubscribe(observer: Observer) -> None:
    """Undo :func:`subscribe`. An observer that is not subscribed is ignored."""
    global _observers
    with _lock:
        _observers = tuple(other for other in _observers if other != observer)
        set_observing(bool(_observers))


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Subscribe ``observer`` inside a ``with`` block."""
    subscribe(observer)
    try:
        yield
    finally:
        unsubscribe(observer)


@contextmanager
def observing_alone(observer: Observer) -> Iterator[None]:
    """As :func:`observing`, and the other observers miss the calls of the block."""
    others = _observers
    for other in others:
        unsubscribe(other)
    try:
        with observing(observer):
            yield
    finally:
        for other in others:
            subscribe(other)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide this thread's operator calls from the observers."""
    before = getattr(_thread, "hidden", False)
    _thread.hidden = True
    try:
        yield
    finally:
        _thread.hidden = before


def is_unobserved() -> bool:
    """Whether this thread is inside :func:`unobserved`, as it is within an observed kernel."""
    return getattr(_thread, "hidden", False)


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def device_of(args: tuple[Any, ...]) -> torch.device:
    """The device of a call: that of its first tensor or device argument."""
    for arg in args:
        if isinstance(arg, Tensor):
            return arg.device
        if isinstance(arg, torch.device):
            return arg
    return torch.device("cpu")


def moved_to(device: torch.device, values: Iterable[Any]) -> tuple[Any, ...]:
    """A call's arguments or outputs, as they would be on another device."""
    return tuple(
        v.to(device) if isinstance(v, Tensor) else device if isinstance(v, torch.device) else v
        for v in values
    )


def call(spec: OpSpec, args: tuple[Any, ...], kernel: Callable[..., Any] | None = None) -> Any:
    """Run a kernel, by default the spec's, and tell the observers.

    Calls that either makes meanwhile are not observed.
    """
    observers, kernel = _observers, kernel or spec.kernel
    if not observers or getattr(_thread, "hidden", False):
        return kernel(*args)
    return _observed_call(spec, args, kernel, observers)


def profiled_range(name: str) -> Any:
    """A context that torch.profiler shows under ``name``, and that costs nothing without it."""
    on = torch.autograd._profiler_enabled()
    return torch.profiler.record_function(name) if on else nullcontext()


@contextmanager
def opaque_range(name: str) -> Iterator[None]:
    """As :func:`profiled_range`, and torch.profiler records nothing inside it.

    MMCV's CPU kernels index a tensor for each pair of boxes, which would be millions of events.
    """
    if not torch.autograd._profiler_enabled() or getattr(_thread, "opaque", False):
        yield
        return
    with profiled_range(name):
        _thread.opaque = True
        torch.autograd._enable_record_function(False)  # For this thread.
        try:
            yield
        finally:
            torch.autograd._enable_record_function(True)
            _thread.opaque = False


@torch._disable_dynamo  # Unlike torch.compiler.disable, it imports the compiler only when called.
def _observed_call(
    spec: OpSpec,
    args: tuple[Any, ...],
    kernel: Callable[..., Any],
    observers: tuple[Observer, ...],
) -> Any:
    with unobserved():
        timer = Timer(device_of(args), kind=(spec.name, spec.direction))
        with opaque_range(KERNEL_RANGE):
            timer.mark()
            result = kernel(*args)
            timer.mark()
        outputs = as_tuple(result)
        finished = OpCall(spec, args, outputs, timer)
        for observer in observers:
            observer(finished)
    if finished.outputs is outputs:
        return result
    return finished.outputs[0] if isinstance(result, Tensor) else finished.outputs

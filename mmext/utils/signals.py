"""Ending on SIGTERM as on Ctrl-C. This imports nothing heavy."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Terminated(KeyboardInterrupt):
    """SIGTERM. Whatever cleans up after Ctrl-C does so after this too."""


def interruption(error: BaseException | None) -> KeyboardInterrupt | None:
    """The Ctrl-C or SIGTERM that ``error`` is, or that was being handled when it arose.

    A library's bare ``except`` can turn one into any error, as MMEngine's does into SyntaxError.
    """
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error


def raise_terminated() -> None:
    """Raise :class:`Terminated`, unless that would cut short the clean-up after an earlier one."""
    if interruption(sys.exc_info()[1]) is None:
        raise Terminated


def mmext_handles_sigterm() -> bool:
    """Whether this is inside :func:`on_sigterm`."""
    return getattr(signal.getsignal(signal.SIGTERM), "__module__", None) == __name__


def program_handles_sigterm() -> bool:
    """Whether the program that calls mmext has a handler of its own, or ignores the signal."""
    return signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL and not mmext_handles_sigterm()


@contextmanager
def on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    """Call ``action`` for each SIGTERM in this block. Only the main thread can ask for that."""
    previous, owner = signal.getsignal(signal.SIGTERM), os.getpid()
    if threading.current_thread() is not threading.main_thread() or previous is None:
        yield
        return

    def handle(number: int, frame: object) -> None:
        if os.getpid() == owner:
            action()
        else:  # A forked worker inherits the handler, and its pool ends it with this signal.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until the end of a short block that must not be cut in two."""
    held: list[int] = []
    previous = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if (handler := signal.getsignal(number)) is not None:
                    previous[number] = handler
                    signal.signal(number, lambda number, frame: held.append(number))
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])

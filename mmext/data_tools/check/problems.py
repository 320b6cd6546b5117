"""Constructors of the problems that the checks report."""

from mmext.datasets import Problem
from mmext.engine.errors import user_message


def error(kind: str, message: str) -> Problem:
    """A problem that breaks training or scoring."""
    return Problem(severity="error", message=message, kind=kind)


def warning(kind: str, message: str) -> Problem:
    """A problem that deserves a look, but need not stop training."""
    return Problem(severity="warning", message=message, kind=kind)


def exception_text(failure: Exception) -> str:
    """An exception's message without its full stop, to end a sentence with."""
    return (user_message(failure) or f"{type(failure).__name__}: {failure}").rstrip(".")

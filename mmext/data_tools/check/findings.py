"""Making the problems that the checks report."""

from mmext.datasets import Problem
from mmext.engine.errors import user_message


def error(kind: str, message: str) -> Problem:
    """A fault with which training or scoring cannot go right."""
    return Problem(severity="error", message=message, kind=kind)


def warning(kind: str, message: str) -> Problem:
    """Something to look at, with which a model may yet train well."""
    return Problem(severity="warning", message=message, kind=kind)


def cause(failure: Exception) -> str:
    """An exception as the end of a sentence."""
    return (user_message(failure) or f"{type(failure).__name__}: {failure}").rstrip(".")

"""What is wrong with a data set, as values, so that all of it can be listed in one go."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmext.utils import UserError

from .messages import warn

SLIVERS = "slivers"
"""The kind of a warning that holds only where objects of difficulty 2 are not ignored."""

_SHOWN = 10


@dataclass(frozen=True)
class Problem:
    """An error or a warning about a data set.

    Attributes:
        severity: ``'error'`` stops a run; ``'warning'`` is logged.
        message: The file, the line where there is one, the cause and the remedy.
        kind: ``'label'`` (a line or a file), ``'no-area'``, ``'no-label'``, ``'no-image'``,
            ``'image'``, ``'folder'``, ``'classes'`` or ``'slivers'``.
    """

    severity: str
    message: str
    kind: str = "label"

    def __str__(self) -> str:
        return self.message


def errors_in(problems: Sequence[Problem]) -> list[Problem]:
    """Return the problems that stop a run."""
    return [problem for problem in problems if problem.severity == "error"]


def warnings_in(problems: Sequence[Problem]) -> list[Problem]:
    """Return the other problems."""
    return [problem for problem in problems if problem.severity != "error"]


def raise_errors(problems: Sequence[Problem]) -> None:
    """Raise the first few errors as one ``UserError``; if there is none, log the warnings."""
    errors = [problem.message for problem in errors_in(problems)]
    if errors:
        raise UserError("\n".join(_first_few(errors, "errors")))
    for message in _first_few([problem.message for problem in problems], "warnings"):
        warn(message)


def _first_few(messages: list[str], what: str) -> list[str]:
    if len(messages) <= _SHOWN:
        return messages
    return [
        *messages[:_SHOWN],
        f"{len(messages) - _SHOWN} more {what}: `mmext check-data` lists them.",
    ]

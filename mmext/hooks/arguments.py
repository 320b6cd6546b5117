"""Refusing a hook's bad arguments, in messages that name the hook."""

import math
from typing import Any

from mmext.utils import UserError


class Arguments:
    """Each method returns the value that it is given, or raises :class:`UserError`."""

    def __init__(self, hook: object) -> None:
        self._hook = type(hook).__name__

    def whole_number(self, name: str, value: Any, *, least: int = 1) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise self.refusal(name, f"a whole number of {least} or more", value)
        return value

    def amount(self, name: str, value: Any) -> float:
        if not _is_number(value) or not 0 <= value < math.inf:
            raise self.refusal(name, "a finite number of 0 or more", value)
        return float(value)

    def share(self, name: str, value: Any) -> float:
        if not _is_number(value) or not 0 <= value <= 1:
            raise self.refusal(name, "a share from 0 to 1", value)
        return float(value)

    def switch(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool):
            raise self.refusal(name, "True or False", value)
        return value

    def choice(self, name: str, value: Any, *choices: str) -> str:
        if value not in choices:
            *others, last = map(repr, choices)
            raise self.refusal(name, f"{', '.join(others)} or {last}", value)
        return value

    def refusal(self, name: str, wanted: str, value: Any) -> UserError:
        return UserError(f"{self._hook}: {name} must be {wanted}, but got {value!r}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)

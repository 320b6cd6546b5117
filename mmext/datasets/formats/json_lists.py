"""The lists in a JSON object, with the line of each entry, which ``json.loads`` does not keep."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmext.utils import UserError

from ..io.text import read_text
from .base import MAX_DEPTH, too_deep

MAX_JSON_BYTES = 2**31
"""The largest COCO file; that of COCO's own training split is under a quarter of it."""

_SPACE = re.compile(r"\s*")


def read_lists(path: Path) -> dict[str, list[tuple[int, Any]]]:
    """Return each list in the file's outermost object, as pairs of a line and an entry.

    Raises:
        UserError: The file is not one JSON object, or is past a limit.
    """
    cursor = _Cursor(path, read_text(path, MAX_JSON_BYTES))
    lists: dict[str, list[tuple[int, Any]]] = {}
    for _ in cursor.members("{", "}"):
        key = cursor.value()
        if not isinstance(key, str) or key in lists:
            raise cursor.broken("expected a key that is not used above")
        cursor.expect(":")
        if cursor.peek() == "[":
            lists[key] = [(cursor.line(), cursor.value()) for _ in cursor.members("[", "]")]
        else:
            cursor.value()
    if cursor.peek():
        raise cursor.broken("expected the end of the file")
    return lists


class _Cursor:
    """Steps through the two outer levels, and leaves each value there to ``json``."""

    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, text
        self.position = self._counted = 0
        self._line = 1
        self._decoder = json.JSONDecoder()

    def peek(self) -> str:
        if space := _SPACE.match(self.text, self.position):
            self.position = space.end()
        return self.text[self.position : self.position + 1]

    def line(self) -> int:
        self._line += self.text.count("\n", self._counted, self.position)
        self._counted = self.position
        return self._line

    def broken(self, cause: str) -> UserError:
        column = self.position - self.text.rfind("\n", 0, self.position)
        return UserError(
            f"{self.path}, line {self.line()}: not COCO's JSON ({cause}, at column {column}). "
            "Correct it, or export it again."
        )

    def expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self.broken(f"expected '{mark}'")
        self.position += 1

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Stop at the start of each member, for the caller to read it."""
        self.expect(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self.expect(",")
        self.position += 1

    def value(self) -> Any:
        self.peek()
        start = self.position
        try:
            value, end = self._decoder.raw_decode(self.text, start)
        except json.JSONDecodeError as error:
            self.position = error.pos
            raise self.broken(error.msg.removesuffix(" at")) from None
        except ValueError:
            raise self.broken("a number has thousands of digits") from None
        except RecursionError:
            raise too_deep(self.path, self.line()) from None
        brackets = sum(self.text.count(mark, start, end) for mark in "[{")
        if brackets > MAX_DEPTH - 2 and _deeper(value, MAX_DEPTH - 2):
            raise too_deep(self.path, self.line())
        self.position = end
        return value


def _deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, list | dict):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper(item, levels - 1) for item in inner)

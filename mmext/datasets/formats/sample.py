"""A look into a file, which every format shares when it is asked whether the file is its own."""

import contextlib
import itertools
import json
import re
from functools import cached_property
from pathlib import Path

from mmext.utils import UserError

from .base import BadObject
from .text_rows import object_lines, split_fields
from .xml_elements import read_xml

_BYTES = 2**16
_ROWS = 10
_KEY = re.compile(r'"(\w{1,40})"\s*:\s*([\[{]?)')


class FileSample:
    """Parts of a file, each read when it is first asked for. Those of a broken file are empty.

    Args:
        path: The file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def start(self) -> str:
        """The text in the first 64 KiB."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                data = file.read(_BYTES)
        except OSError:
            return ""
        return data.decode(json.detect_encoding(data), errors="ignore")

    @property
    def is_cut(self) -> bool:
        """Whether the file goes on after ``start``."""
        return bool(self.start) and self.path.stat().st_size > _BYTES

    @cached_property
    def keys(self) -> frozenset[str]:
        """The JSON keys in ``start``, at any depth. Those of a list or an object have a twin
        that ends in ``[`` or ``{``.
        """
        found = set(_KEY.findall(self.start))
        return frozenset(text for key, opens in found for text in (key, key + opens))

    @cached_property
    def rows(self) -> list[list[str]]:
        """The fields of the first ten lines that are not blank, a comment or a header."""
        rows = []
        with contextlib.suppress(UserError, BadObject):
            for _, line in itertools.islice(object_lines(self.path), _ROWS):
                rows.append(split_fields(line))
        return rows

    @cached_property
    def tags(self) -> frozenset[str]:
        """The XML tags of the whole file, in lower case."""
        with contextlib.suppress(UserError):
            if (root := read_xml(self.path)) is not None:
                return frozenset(element.tag for element in root.iter())
        return frozenset()

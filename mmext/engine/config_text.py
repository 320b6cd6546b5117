"""Writing a config so that MMEngine reads the same values back.

MMEngine fills in ``{{ }}`` anywhere in a file's text, inside strings too. Its own writer does not
allow for that, nor for a quote in a key, a ``Path`` or an infinity.
"""

import json
import keyword
import math
import os
import re
from pathlib import Path
from typing import Any

import mmengine
from mmengine.config import Config

from mmext.utils.files import PathLike

_TEMPLATE_START = re.compile(r"\{(?=\{)")


class LiteralConfig(Config):
    """A config whose saved copies, in the work folder and in checkpoints, keep text as text."""

    @classmethod
    def of(cls, cfg: Config) -> "LiteralConfig":
        """Return ``cfg`` as one of these. The two share their values."""
        literal = cls.__new__(cls)
        literal.__dict__.update(cfg.__dict__)
        return literal

    @property
    def pretty_text(self) -> str:
        # A top-level key such as `max-iters` cannot be assigned to, and nothing reads one.
        values = {key: value for key, value in self.to_dict().items() if _is_name(key)}
        source = Config(_as_source(values), format_python_code=self._format_python_code)
        return str(source.pretty_text)

    def dump(self, file: PathLike | None = None) -> Any:
        suffix = Path(file or self.filename or "config.py").suffix
        if suffix == ".py":
            text = self.pretty_text
        elif suffix == ".json":
            text = mmengine.dump(self.to_dict(), file_format="json", default=os.fspath)
            text = _TEMPLATE_START.sub(r"\\u007b", text)
        else:
            text = mmengine.dump(self.to_dict(), file_format="yaml")
            if _TEMPLATE_START.search(text):  # YAML has escapes only between double quotes.
                text = mmengine.dump(self.to_dict(), file_format="yaml", default_style='"')
                text = _TEMPLATE_START.sub(r"\\x7b", text)
        if file is None:
            return text
        Path(file).write_text(text, encoding="utf-8")
        return None


def string_literal(text: str) -> str:
    """Python source for a string, in which MMEngine finds no ``{{ }}`` to fill in."""
    source = json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)
    return _TEMPLATE_START.sub(r"\\x7b", source)


class _Source:
    """MMEngine writes an object of a type that it does not know as its ``str()``."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def _as_source(value: Any) -> Any:
    """Replace what MMEngine would write wrongly, and leave the rest to it."""
    if isinstance(value, dict):
        return {_key_as_source(key): _as_source(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_as_source, value))
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and _TEMPLATE_START.search(value):
        return _Source(string_literal(value))
    if isinstance(value, float) and not math.isfinite(value):
        return _Source(f"float('{value}')")
    return value


def _key_as_source(key: Any) -> Any:
    if not isinstance(key, str) or _is_name(key):
        return key
    # MMEngine puts quotes round a key that is no identifier, and escapes nothing.
    plain = re.fullmatch(r"[\w ./-]*", key, re.ASCII) and not key.isidentifier()
    return key if plain else _Source(string_literal(key))


def _is_name(key: str) -> bool:
    """Python normalises a name that is not ASCII, so that ``ﬁ`` would come back as ``fi``."""
    return key.isidentifier() and key.isascii() and not keyword.iskeyword(key)

"""Reading text files, with limits on their size."""

import json
import re
import unicodedata
from pathlib import Path

from mmext.utils import UserError

MAX_LABEL_BYTES = 32 * 2**20
"""The largest label file that is read: about half a million objects."""
MAX_LINES = 2_000_000

# Editors leave these behind: byte-order marks, zero-width spaces and the DOS end-of-file mark.
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    """Return a file's contents.

    Raises:
        UserError: The file cannot be read, or has more than ``limit`` bytes, by default
            ``MAX_LABEL_BYTES``.
    """
    max_bytes = limit or MAX_LABEL_BYTES
    try:
        if path.stat().st_size <= max_bytes:
            return path.read_bytes()
    except OSError as error:
        raise UserError(
            f"{path}: cannot be read ({error.strerror}). Check the path and its permissions."
        ) from None
    raise UserError(
        f"{path}: larger than the limit of {max_bytes // 2**20} MiB for a file of its kind. Check "
        f"that it is the right file; if so, {'split it' if limit else 'cut the image into tiles'}."
    )


def read_text(path: Path, limit: int | None = None) -> str:
    """Return the text of a UTF-8, UTF-16 or UTF-32 file, with every line end as ``\\n``.

    Raises:
        UserError: As :func:`read_bytes`, or the file is not in one of those encodings.
    """
    data = read_bytes(path, limit)
    try:
        # The standard library's rule for the Unicode encodings, which suits any text. A statistical
        # detector such as charset-normalizer takes short GBK or Latin-1 files for UTF-16.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: not valid {error.encoding.upper()} text. Save the file as UTF-8."
        ) from None
    return _INVISIBLE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> list[str]:
    """Return the lines of :func:`read_text`, and refuse more than ``MAX_LINES``."""
    text = read_text(path)
    if text.count("\n") > MAX_LINES:
        raise UserError(
            f"{path}: more than the limit of {MAX_LINES:,} lines. Check that it is the right "
            "file; if so, split it."
        )
    return text.split("\n")


def normalize_unicode(text: str) -> str:
    """Return ``text`` stripped and in NFKC, so that full-width digits and the like are ASCII."""
    if text.isascii() and "\x1a" not in text:
        return text.strip()
    text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))
    return text.replace("\N{MINUS SIGN}", "-").strip()

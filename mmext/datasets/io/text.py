"""Reading text files, with limits on their size."""

import codecs
import re
import unicodedata
from pathlib import Path

from mmext.utils import UserError

MAX_LABEL_BYTES = 32 * 2**20
"""The largest label file that is read: about half a million objects."""
MAX_LINES = 2_000_000

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LINE_END = re.compile(r"\r\n|\r|\n")
# Editors leave these behind: byte-order marks, zero-width spaces and the DOS end-of-file mark.
_INVISIBLE = "\ufeff\u200b\x1a"
_XML_ENCODING = re.compile(
    rb"""\s*<\?xml[^>]*encoding=["']((?:iso|windows|cp|latin|gb|big5|shift|euc|koi8)[\w-]*)""", re.I
)


def normalize_unicode(text: str) -> str:
    """Return ``text`` with full-width digits and commas, and the typeset minus sign, as ASCII."""
    if text.isascii():
        return text.strip()
    # Normalising takes quadratic time on a long run of accents, and no name or object is so long.
    if len(text) <= 1000:
        text = unicodedata.normalize("NFKC", text)
    return text.replace("\N{MINUS SIGN}", "-").strip()


def read_lines(path: Path) -> list[str]:
    """Return the lines of :func:`read_text`, and refuse more than ``MAX_LINES``."""
    text = read_text(path)
    if text.count("\n") > MAX_LINES:
        raise UserError(
            f"{path}: more than the limit of {MAX_LINES:,} lines. Check that it is the right "
            "file; if so, split it."
        )
    return text.split("\n")


def read_text(path: Path, limit: int | None = None) -> str:
    """Return the text of a UTF-8, UTF-16 or UTF-32 file, with every line end as ``\\n``.

    An XML file may declare another encoding.

    Raises:
        UserError: The file cannot be read, is not such text, or has more than ``limit`` bytes,
            by default ``MAX_LABEL_BYTES``.
    """
    data = _read_bytes(path, limit)
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # Only now, since an editor that saves as UTF-8 leaves the declaration as it was.
        declared = _XML_ENCODING.match(data[:200])
        try:
            text = data.decode(declared[1].decode() if declared else encoding)
        except (UnicodeDecodeError, LookupError):
            line = len(_LINE_END.split(data[: error.start].decode(encoding, errors="replace")))
            raise UserError(
                f"{path}, line {line}: not valid {encoding.upper()} text. Save the file as UTF-8."
            ) from None
    for mark in _INVISIBLE:
        text = text.replace(mark, "")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path, limit: int | None) -> bytes:
    most = limit or MAX_LABEL_BYTES
    try:
        size = path.stat().st_size
        if size <= most:
            with path.open("rb") as file:
                # A pipe or a device has no size.
                data = file.read((size or min(most, MAX_LABEL_BYTES)) + 1)
            size = len(data)
    except OSError as error:
        raise UserError(
            f"{path}: cannot be read ({error.strerror}). Check the path and its permissions."
        ) from None
    if size > most:
        advice = "split it" if limit else "cut the image into tiles"
        raise UserError(
            f"{path}: larger than the limit of {most // 2**20} MiB for a file of its kind. Check "
            f"that it is the right file; if so, {advice}."
        )
    return data


def _encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of the first character, which is ASCII.
    if data[:2].count(0) == 1 and len(data) > 1:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"

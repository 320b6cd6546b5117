"""What label readers share, whatever the format: the result, class lookup and text decoding."""

import codecs
import difflib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmext.utils import UserError

from .folders import some

MAX_LABEL_BYTES = 32 * 2**20
"""The largest label file that is read: about half a million objects."""
MAX_LINES = 2_000_000
MAX_NAME = 200
"""The most characters in the name of a class that is found from the files."""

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


@dataclass(frozen=True)
class Labels:
    """The N objects of one image, in the file's order.

    Attributes:
        corners: float64 ``[N, 4, 2]``, as ``(x, y)`` in pixels, in either winding.
        class_ids: int64 ``[N]``, indices into the classes that the reader was given.
        difficulty: int64 ``[N]``; 0 is an ordinary object.
        lines: int64 ``[N]``, each object's line in its file, counted from 1, for messages.
        crowd: bool ``[N]``: a region that stands for many objects, and is always ignored.
    """

    corners: np.ndarray
    class_ids: np.ndarray
    difficulty: np.ndarray
    lines: np.ndarray
    crowd: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))

    def __post_init__(self) -> None:
        if not len(self.crowd):
            object.__setattr__(self, "crowd", np.zeros(len(self), bool))

    def __len__(self) -> int:
        return len(self.class_ids)

    def has_area(self) -> np.ndarray:
        """Return bool ``[N]``: false where all four corners lie on one line."""
        return have_area(self.corners)


def have_area(corners: np.ndarray) -> np.ndarray:
    """Return bool ``[N]`` for ``[N, 4, 2]`` corners: false where all four lie on one line."""
    spokes = corners[:, 1:] - corners[:, :1]
    others = spokes[:, [2, 0, 1]]
    cross = spokes[..., 0] * others[..., 1] - spokes[..., 1] * others[..., 0]
    return np.abs(cross).max(axis=1) > 1e-6


class ClassIndex:
    """Finds a class by name, whatever its letter case and whether ``-``, ``_`` or spaces join it.

    Raises:
        UserError: ``classes`` is not a list of names that differ in more than those ways.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        if (
            not isinstance(classes, Sequence)
            or isinstance(classes, str)
            or not classes
            or not all(isinstance(name, str) and name.strip() for name in classes)
        ):
            raise UserError(
                f"The classes must be a tuple of names, got {classes!r}. Write them as in "
                "metainfo=dict(classes=('car', 'ship')); a single class needs its comma: ('car',)."
            )
        self.classes = tuple(classes)
        self._ids: dict[str, int] = {}
        for index, name in enumerate(classes):
            first = self._ids.setdefault(plain_name(name), index)
            if first != index:
                raise UserError(
                    f"The classes {classes[first]!r} and {name!r} cannot be told apart, because "
                    "letter case, '-', '_' and spaces do not count. Remove or rename one."
                )

    def find(self, name: str) -> int | None:
        """Return the class's index, or None."""
        return self._ids.get(plain_name(name))

    def explain_unknown(self, name: str) -> str:
        """Return the cause and the remedy for a name that :meth:`find` does not know."""
        near = difflib.get_close_matches(plain_name(name[:MAX_NAME]), self._ids, n=1)
        hint = f" (is it {self.classes[self._ids[near[0]]]!r}?)" if near else ""
        return (
            f"unknown class {quote(name)}{hint}. Correct the name, or add it to "
            f"metainfo=dict(classes=...) in the config, which has: {some(self.classes, 100)}"
        )


def plain_name(name: str) -> str:
    """Return what all spellings of one class name have in common."""
    return re.sub(r"[\s_-]+", " ", as_typed(name).casefold())


def as_typed(text: str) -> str:
    """Return ``text`` with full-width digits and commas, and the typeset minus sign, as ASCII."""
    if text.isascii():
        return text.strip()
    # Normalising takes quadratic time on a long run of accents, and no name or object is so long.
    if len(text) <= 1000:
        text = unicodedata.normalize("NFKC", text)
    return text.replace("\N{MINUS SIGN}", "-").strip()


def quote(text: str) -> str:
    """Quote a piece of a user's file for a message, cut short if it is long."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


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

"""The font that has a text's characters, and what stands for a class whose name no font has."""

import contextlib
import functools
import re
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font
from PIL import ImageFont

# Matplotlib, which MMEngine requires, ships this font; a server may have no other.
_SHIPPED = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
_STYLED = re.compile(r"bold|black|italic|oblique|light|thin", re.I)


def class_caption(name: str, label: int) -> str:
    """Return what a picture calls a class: its name, or ``class N`` if no font can draw that."""
    return name if _font_file(name) else f"class {label}"


def font_for(text: str, size: int) -> ImageFont.FreeTypeFont:
    """Return a font that has all of the text's characters, if this machine has one."""
    return _font(_font_file(text) or _SHIPPED, size)


@functools.cache
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


def _font_file(text: str) -> str | None:
    # Without its digits, a tag is the same for every score, and is looked up once.
    return _SHIPPED if text.isascii() else _font_with(frozenset(text).difference("0123456789"))


@functools.lru_cache(1024)
def _font_with(characters: frozenset[str]) -> str | None:
    if _has(_SHIPPED, characters):
        return _SHIPPED
    wanted = characters.union("0123456789.:")
    return next((path for path in _system_fonts() if _has(path, wanted)), None)


def _has(path: str, characters: frozenset[str]) -> bool:
    # A damaged font of the system's is passed over.
    with contextlib.suppress(OSError, RuntimeError):
        font = FT2Font(path)
        return font.scalable and all(font.get_char_index(ord(one)) for one in characters)
    return False


@functools.cache
def _system_fonts() -> list[str]:
    """Return the installed fonts, the plain ones first."""
    # On its first import, this module indexes every font, which Latin names need not wait for.
    from matplotlib.font_manager import findSystemFonts

    # The Last Resort font has every character, but one picture for each script.
    paths = [path for path in findSystemFonts() if "lastresort" not in Path(path).name.lower()]
    return sorted(paths, key=lambda path: (bool(_STYLED.search(Path(path).name)), path))

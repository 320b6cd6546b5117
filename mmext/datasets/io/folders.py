"""Finding the images and the label files in a folder, by the name that pairs them."""

import re
import unicodedata
from collections.abc import Callable, Collection
from pathlib import Path

from mmext.utils import UserError
from mmext.utils.text import format_names

from ..messages import warn

IMAGE_SUFFIXES = frozenset(
    f".{name}"
    for name in (
        *("png", "jpg", "jpeg", "jpe", "jfif", "jp2", "tif", "tiff", "bmp"),
        *("webp", "avif", "gif", "pbm", "pgm", "ppm", "pnm"),
    )
)

CLASS_LIST = re.compile(r"(?:_?classes|class_?names|labels)\.txt|.*\.names", re.I)
"""The names of files that list classes, one on a line."""

# What labelling tools and downloads leave beside the data. None of it holds objects.
_SIDECAR = re.compile(
    rf"{CLASS_LIST.pattern}|(?:readme|licen[cs]e)(?:\..*)?|predefined_classes\.txt|sysdata\.xml"
    r"|(?:autosplit_)?(?:train|val|valid|trainval|test)\.txt|.*\.(?:aux\.xml|ya?ml|cache)",
    re.I,
)

WHERE_DATA_IS = (
    "Set the environment variable MMEXT_DATA to the folder that holds your data sets, or correct "
    "data_root, ann_file and data_prefix in the config"
)


def stem_of(path: Path) -> str:
    """Return the name that pairs an image with its labels."""
    # macOS decomposes accents in file names; a pair may come from two systems.
    return unicodedata.normalize("NFC", path.stem)


def is_sidecar(name: str) -> bool:
    """Tell a class list, an image list or a README from a label file, by its name."""
    return bool(_SIDECAR.fullmatch(name))


def list_folder(folder: Path, kind: str) -> list[Path]:
    """Return the sorted entries of ``folder`` that are not hidden.

    Raises:
        UserError: The folder cannot be opened. ``kind`` names it in the message.
    """
    try:
        entries = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise UserError(
            f"Cannot open the {kind} folder {folder.absolute()} ({error.strerror}). "
            f"{WHERE_DATA_IS}."
        ) from None
    return sorted(entries, key=lambda path: path.name)


def find_files(
    folder: Path,
    suffixes: Collection[str],
    kind: str,
    report: Callable[[str], None] = warn,
    expected: Callable[[Path], bool] = lambda path: False,
) -> dict[str, Path]:
    """Return the files of ``folder`` that have one of ``suffixes`` in any case, by sorted stem.

    Hidden files are passed over. ``report`` is told of any other entry that is left out, unless it
    is ``expected``, an image or a sidecar. ``kind`` names the files in messages.

    Raises:
        UserError: The folder is missing, has no such file, or has two with one stem.
    """
    entries = list_folder(folder, kind)
    found: dict[str, Path] = {}
    left_out = []
    for path in entries:
        if path.suffix.lower() in suffixes and not path.is_dir():
            first = found.setdefault(stem_of(path), path)
            if first is not path:
                raise UserError(
                    f"{first} and {path.name} have the same name but for the suffix, and images "
                    "are paired with labels by that name. Remove or rename one."
                )
        elif not (path.suffix.lower() in IMAGE_SUFFIXES or is_sidecar(path.name) or expected(path)):
            left_out.append(path.name)
    if not found:
        holds = f"only {format_names([path.name for path in entries])}" if entries else "nothing"
        raise UserError(
            f"The data set is empty: {folder.absolute()} has no {kind} files "
            f"({' '.join(sorted(suffixes))}); it holds {holds}. {WHERE_DATA_IS}."
        )
    if left_out:
        report(f"{folder}: not read, as they are not {kind} files: {format_names(left_out)}.")
    return found

"""Finding the images and the label files in a folder, by the name that pairs them."""

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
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

IMAGE_LIST = re.compile(
    r"(?:autosplit_)?(?:trainval|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)\.txt", re.I
)
"""The usual names of files that list a split's images."""

# What labelling tools and downloads leave beside the data. None of it holds objects.
_SIDECAR = re.compile(
    rf"{CLASS_LIST.pattern}|(?:readme|licen[cs]e)(?:\..*)?|predefined_classes\.txt|sysdata\.xml"
    rf"|{IMAGE_LIST.pattern}|notes\.json|obj\.data|thumbs\.db|desktop\.ini|__MACOSX|@eaDir"
    r"|.*\.(?:aux\.xml|ya?ml|cache|npy|aux|rrd|prj|ovr|msk|rpb|imd|qmd|qml|qg[sz]~?)"
    r"|.*\.(?:(?:tf|tiff?|jg|jpe?g|pn?g|j2|bm?p)w|wld)"
    r"|.*Zone\.Identifier",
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


def map_sidecars(image: Path) -> list[Path]:
    """Return the names that an image's ``.aux.xml`` and its world file may have."""
    kind = image.suffix[1:]
    suffixes = [f".{kind[:1]}{kind[-1:]}w", f".{kind}w", ".wld"]
    cased = [case(suffix) for suffix in suffixes for case in (str.lower, str.upper)]
    return [Path(f"{image}.aux.xml"), *map(image.with_suffix, cased)]


def is_subfolder(path: Path) -> bool:
    """Tell a folder that may hold data from a file, and from the system's copies of metadata."""
    return path.name not in ("__MACOSX", "@eaDir") and os.path.isdir(path)


def list_folder(folder: Path, kind: str, recursive: bool = False) -> list[Path]:
    """Return the sorted entries of ``folder`` that are not hidden.

    With ``recursive``, each subfolder is replaced by its entries.

    Raises:
        UserError: The folder cannot be opened. ``kind`` names it in the message.
    """
    if recursive:
        return list(_walk(folder, kind, frozenset()))
    return [folder / name for name in list_names(folder, kind)]


def list_names(folder: Path, kind: str) -> list[str]:
    """Return the names of :func:`list_folder`'s entries, which is much quicker than their paths."""
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise UserError(
            f"Cannot open the {kind} folder {folder.absolute()} ({error.strerror}). "
            f"{WHERE_DATA_IS}."
        ) from None
    return [name for name in sorted(names) if not name.startswith(".")]


def _walk(folder: Path, kind: str, above: frozenset[str]) -> Iterator[Path]:
    # A link may lead back to a folder above it.
    if (real := os.path.realpath(folder)) not in above:
        for path in list_folder(folder, kind):
            if path.suffix.lower() not in IMAGE_SUFFIXES and is_subfolder(path):
                yield from _walk(path, kind, above | {real})
            else:
                yield path


def key_of(path: Path, folder: Path) -> str:
    """Return the stem of a file in ``folder``, after the subfolders that it is in."""
    inner = path.parts[len(folder.parts) : -1]
    return unicodedata.normalize("NFC", "/".join([*inner, path.stem]))


def find_files(
    folder: Path,
    suffixes: Collection[str],
    kind: str,
    report: Callable[[str], None] = warn,
    expected: Callable[[Path], bool] = lambda path: False,
    recursive: bool = False,
) -> dict[str, Path]:
    """Return the files of ``folder`` that have one of ``suffixes`` in any case, by ``key_of``.

    Hidden files are passed over. ``report`` is told of any other entry that is left out, unless it
    is ``expected``, an image or a sidecar. ``kind`` names the files in messages.

    Raises:
        UserError: The folder is missing, has no such file, or has two with one stem.
    """
    entries = list_folder(folder, kind, recursive)
    # One listing tells the subfolders, which spares each file a system call.
    subfolders = set(next(os.walk(folder), ("", [], []))[1]) if entries and not recursive else ()
    found: dict[str, Path] = {}
    left_out = []
    for path in entries:
        is_folder = os.path.isdir(path) if recursive else path.name in subfolders
        if path.suffix.lower() in suffixes and not is_folder:
            first = found.setdefault(key_of(path, folder) if recursive else stem_of(path), path)
            if first is not path:
                raise UserError(
                    f"{first} and {path.name} have the same name but for the suffix, and images "
                    "are paired with labels by that name. Remove or rename one."
                )
        elif not (path.suffix.lower() in IMAGE_SUFFIXES or is_sidecar(path.name) or expected(path)):
            left_out.append(path.name)
    if not found:
        holds = f"only {format_names([path.name for path in entries])}" if entries else "nothing"
        nested = " To read its subfolders, set recursive=True." * any(map(is_subfolder, entries))
        raise UserError(
            f"The data set is empty: {folder.absolute()} has no {kind} files "
            f"({' '.join(sorted(suffixes))}); it holds {holds}. {WHERE_DATA_IS}.{nested}"
        )
    if left_out:
        report(f"{folder}: not read, as they are not {kind} files: {format_names(left_out)}.")
    return found

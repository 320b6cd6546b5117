"""Finding a split's images and label files, and pairing them by name."""

import logging
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

from mmengine.logging import print_log

from mmext.utils import UserError

IMAGE_SUFFIXES = frozenset(
    f".{name}"
    for name in (
        *("png", "jpg", "jpeg", "jpe", "jfif", "jp2", "tif", "tiff", "bmp"),
        *("webp", "avif", "gif", "pbm", "pgm", "ppm", "pnm"),
    )
)

WHERE_DATA_IS = (
    "Set the environment variable MMEXT_DATA to the folder that holds your data sets, or correct "
    "data_root, ann_file and data_prefix in the config"
)


def find_files(folder: Path, suffixes: Collection[str], kind: str) -> dict[str, Path]:
    """Return the files of ``folder`` that have one of ``suffixes`` in any case, by sorted stem.

    Hidden files are passed over; any other entry that is left out is logged. ``kind`` names the
    files in messages.

    Raises:
        UserError: The folder is missing, has no such file, or has two with one stem.
    """
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise UserError(
            f"Cannot open the {kind} folder {folder.absolute()} ({error.strerror}). "
            f"{WHERE_DATA_IS}."
        ) from None
    found: dict[str, Path] = {}
    left_out = []
    for path in entries:
        if path.suffix.lower() in suffixes and not path.is_dir():
            # macOS decomposes accents in file names; a pair may come from two systems.
            first = found.setdefault(unicodedata.normalize("NFC", path.stem), path)
            if first is not path:
                raise UserError(
                    f"{first} and {path.name} have the same name but for the suffix, and images "
                    "are paired with labels by that name. Remove or rename one."
                )
        # Images and labels may share a folder.
        elif path.suffix.lower() not in IMAGE_SUFFIXES | {".txt"}:
            left_out.append(path.name)
    if not found:
        holds = f"only {some([path.name for path in entries])}" if entries else "nothing"
        raise UserError(
            f"The data set is empty: {folder.absolute()} has no {kind} files "
            f"({' '.join(sorted(suffixes))}); it holds {holds}. {WHERE_DATA_IS}."
        )
    if left_out:
        warn(f"{folder}: not read, as they are not {kind} files: {some(left_out)}.")
    return found


def pair_files(image_folder: Path, label_folder: Path) -> list[tuple[Path, Path | None]]:
    """Return each image with its ``.txt`` label file, or with None (and a warning) if it has none.

    Raises:
        UserError: As :func:`find_files`, or a label file has no image.
    """
    images = find_files(image_folder, IMAGE_SUFFIXES, "image")
    labels = find_files(label_folder, {".txt"}, "label")
    orphans = [path.name for stem, path in labels.items() if stem not in images]
    if orphans:
        raise UserError(
            f"{label_folder}: {len(orphans)} label file(s) have no image of the same name in "
            f"{image_folder}: {some(orphans)}. Add the images, or move these files away."
        )
    bare = [path.name for stem, path in images.items() if stem not in labels]
    if bare:
        warn(
            f"{image_folder}: {len(bare)} image(s) have no label file in {label_folder} and count "
            f"as having no objects: {some(bare)}. An empty label file says so without a warning."
        )
    return [(path, labels.get(stem)) for stem, path in images.items()]


def some(names: Sequence[str], limit: int = 5) -> str:
    """List the first few names, and count the rest."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def warn(message: str) -> None:
    """Write a warning to the run's log."""
    print_log(message, logger="current", level=logging.WARNING)

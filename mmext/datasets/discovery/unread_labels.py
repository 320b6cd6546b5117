"""The labels in a folder that none of its splits reads."""

import contextlib
import filecmp
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from mmext.utils import UserError
from mmext.utils.text import format_names

from ..formats.registry import format_of, image_stems, label_suffixes
from ..io.folders import IMAGE_SUFFIXES, list_folder, stem_of
from ..problems import Problem
from .declared import find_declaration
from .image_lists import listed_images, listed_stem
from .layouts import unwrapped
from .splits import IMAGE_FOLDERS, Split, parts_of, split_word

_DEPTH = 4


def unread_labels(root: Path, splits: Collection[Split]) -> list[Problem]:
    """Return warnings for the labels below ``root`` that are in none of ``splits``.

    A file for one image counts if an image has its name, and if it is no copy of one that is read.
    """
    root, parts = unwrapped(root), [part for split in splits for part in parts_of(split)]
    paths = list(_files(root, _DEPTH))
    images = {stem_of(path).casefold() for path in paths if path.suffix.lower() in IMAGE_SUFFIXES}
    used = {part.labels.resolve() for part in parts if part.labels}
    folders: dict[Path, list[Path]] = {}
    whole_splits = []
    for path in paths:
        format = None if path.suffix.lower() in IMAGE_SUFFIXES else format_of(path)
        if format and not format.per_image:
            whole_splits.append(path)
        elif format and not images.isdisjoint(image_stems([stem_of(path).casefold()])):
            folders.setdefault(path.parent, []).append(path)

    places = [
        f"{folder} ({len(files)} file(s))"
        for folder, files in folders.items()
        if not _readers(folder, parts) and not all(_is_copy(path, used) for path in files)
    ]
    places += [str(path) for path in whole_splits if path.resolve() not in used]
    declaration = find_declaration(root)
    messages = list(declaration.warnings) if declaration else []
    if places:
        messages.append(
            f"Labels that no split reads: {format_names(places)}. To use them, move them and their "
            "images into a split's folders, under one name, or name them in a config with ann_file."
        )
    if not (declaration and declaration.places) and (aside := _unread_siblings(paths, parts)):
        messages.append(
            f"Images that no split reads: {format_names(aside)}. If they are background, give "
            "each a label file without objects."
        )
    for folder, files in folders.items():
        if unlisted := _unlisted(files, _readers(folder, parts)):
            messages.append(
                f"{folder}: {len(unlisted)} label file(s) are in no split's list of images, and "
                f"are not read: {format_names(unlisted)}. To use them, add their images to a list."
            )
    return [Problem("warning", message, "folder") for message in messages]


def _files(folder: Path, depth: int) -> Iterator[Path]:
    suffixes = IMAGE_SUFFIXES | label_suffixes()
    # A folder that cannot be opened is an error only if a split needs it.
    with contextlib.suppress(UserError):
        for path in list_folder(folder, "data"):
            if path.suffix.lower() in suffixes or os.path.isfile(path):
                yield path
            elif depth and os.path.isdir(path):
                yield from _files(path, depth - 1)


def _unread_siblings(paths: list[Path], parts: Collection[Split]) -> list[str]:
    """Return the folders such as ``images/train/empty``, where only ``images/train/a`` is read."""
    read = {part.images for part in parts}
    homes = {home for folder in read for home in folder.parents if _is_a_splits_images(home)}
    folders = {path.parent for path in paths if path.suffix.lower() in IMAGE_SUFFIXES}
    lineages = {folder: {folder, *folder.parents} for folder in folders}
    return sorted(str(one) for one, line in lineages.items() if line & homes and not line & read)


def _is_a_splits_images(folder: Path) -> bool:
    """Whether a folder is named as ``images/train`` or ``train/images`` is."""
    names = folder.name, folder.parent.name
    return any(
        split_word(one) and IMAGE_FOLDERS.match(other) for one, other in (names, names[::-1])
    )


def _is_copy(path: Path, folders: Collection[Path]) -> bool:
    for folder in folders:
        with contextlib.suppress(OSError):
            if filecmp.cmp(path, folder / path.name, shallow=False):
                return True
    return False


def _readers(folder: Path, parts: Collection[Split]) -> list[Split]:
    """Return the parts of splits that read the label files in a folder."""
    real = folder.resolve()
    return [
        part
        for part in parts
        if part.labels
        and (real == part.labels.resolve() or (part.recursive and part.labels in folder.parents))
    ]


def _unlisted(files: list[Path], parts: Collection[Split]) -> list[str]:
    lists = [part.image_list for part in parts]
    # The reader reports a broken list.
    with contextlib.suppress(UserError):
        if lists and all(lists):
            listed = {listed_stem(name) for path in lists if path for name in listed_images(path)}
            return [path.name for path in files if stem_of(path) not in listed]
    return []

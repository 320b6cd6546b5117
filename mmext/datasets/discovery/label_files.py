"""Which files in a label folder hold one image's labels."""

import os
from collections.abc import Collection
from pathlib import Path

from mmext.utils import UserError

from ..formats.label_format import LabelFormat
from ..formats.registry import fallback_format, format_of, label_suffixes
from ..formats.sample import FileSample
from ..io.folders import IMAGE_SUFFIXES, is_sidecar, key_of, list_folder, list_names
from .image_lists import is_image_list
from .splits import Split


def is_label_file(path: Path, format: LabelFormat | None) -> bool:
    """Tell a file for one image from the others with its suffix."""
    if format and not is_sidecar(path.name) and format.recognise(FileSample(path)):
        return True
    found = format_of(path)
    return bool(found and found.per_image) and not is_image_list(path)


def label_files(folder: Path, suffixes: Collection[str], recursive: bool) -> list[Path]:
    """Return the files with these suffixes, but for lists of classes and the like."""
    paths = list_folder(folder, "label", recursive)
    return [path for path in paths if path.suffix.lower() in suffixes and not is_sidecar(path.name)]


def suffixes_in(folder: Path, part: Split) -> Collection[str]:
    """Return the suffix of the folder's label files, or all suffixes if it has none."""
    known, names = label_suffixes(), list_names(folder, "label")
    only = known.intersection(os.path.splitext(name)[1].lower() for name in names)
    if len(only) == 1 and not part.recursive:
        return only
    paths = list_folder(folder, "label", part.recursive)
    images = {
        key_of(path, part.images)
        for path in list_folder(part.images, "image", part.recursive)
        if path.suffix.lower() in IMAGE_SUFFIXES
    }
    present: set[str] = set()
    paired: set[str] = set()
    for path in paths:
        if (suffix := path.suffix.lower()) in known and suffix not in paired:
            has_image = key_of(path, folder) in images
            if (has_image or suffix not in present) and is_label_file(path, None):
                present.add(suffix)
                paired |= {suffix} if has_image else set()
    # A tool that exports text or XML leaves its own files beside them.
    chosen = sorted(set(filter(fallback_format, paired)) or paired)
    if len(chosen) > 1:
        raise UserError(
            f"{folder} has both {chosen[0]} and {chosen[1]} files for its images. Move one kind "
            "away, or say which to read, as in format='rolabelimg'."
        )
    return chosen or sorted(present)[:1] or sorted(known)

"""Text files that list images, and finding an image by a path from another machine."""

import itertools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..formats.registry import format_of
from ..formats.sample import FileSample
from ..io.folders import IMAGE_SUFFIXES, list_folder, stem_of
from ..io.text import read_lines


def path_parts(written: str) -> tuple[str, ...]:
    """Return the names in a path that any system wrote."""
    return tuple(part for part in written.replace("\\", "/").split("/") if part not in ("", "."))


def common_start(paths: Iterable[Sequence[str]]) -> int:
    """Count the names with which all these paths begin."""
    columns = zip(*paths, strict=False)
    return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, columns)))


def listed_images(image_list: Path) -> dict[str, int]:
    """Return the names or paths in a list of images, each with its line."""
    if image_list.is_dir():
        files = [path for path in list_folder(image_list, "label") if format_of(path)]
        return {f"{path.stem}.png": number for number, path in enumerate(files, start=1)}
    names: dict[str, int] = {}
    for number, line in enumerate(read_lines(image_list), start=1):
        name = line.strip().strip('"')
        if path_parts(name) and not name.startswith("# "):
            names.setdefault(name, number)
    return names


def listed_stem(written: str) -> str:
    """Return the stem of a listed image, whose suffix may be left out."""
    name = path_parts(written)[-1]
    stem, suffix = os.path.splitext(name)
    return unicodedata.normalize("NFC", stem if suffix.lower() in IMAGE_SUFFIXES else name)


def is_image_list(path: Path) -> bool:
    """Tell a list of image files from a label file, by its first lines."""
    if path.suffix.lower() != ".txt":
        return False
    lines = (line.strip().strip('"') for line in FileSample(path).start.splitlines())
    first = next((line for line in lines if line and not line.startswith("#")), "")
    return os.path.splitext(first)[1].lower() in IMAGE_SUFFIXES


class ImageIndex:
    """Finds images by name. Where names repeat, the folders in the written path decide."""

    def __init__(self, images: Iterable[Path]) -> None:
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        folders = set()
        for image in images:
            self._by_stem[stem_of(image)].append(image)
            folders.add(image.parts[:-1])
        self._folder_names = {parts[-1] for parts in folders if parts and len(folders) > 1}

    def find(self, written: str, start: Path, suffix: str | None = None) -> list[Path]:
        """Return the images that fit a path best: just one, unless it is missing or unclear.

        Args:
            written: A name, or a path from ``start`` or on another machine.
            start: The folder from which a relative path counts.
            suffix: What the image's suffix must be, in lower case.
        """
        if not (parts := path_parts(written)):
            return []
        named = self._by_stem.get(listed_stem(written), [])
        images = [image for image in named if suffix in (None, image.suffix.lower())]
        folders = parts[:-1]
        # An image that is missing from one folder must not be replaced by another's.
        if folders and folders[-1] in self._folder_names:
            images = [image for image in images if image.parent.name == folders[-1]]
        if len(images) < 2:
            return images
        exact = start.joinpath(*folders)
        fits = [
            (image.parent == exact, common_start([image.parts[-2::-1], folders[::-1]]))
            for image in images
        ]
        best = max(fits)
        return [image for image, fit in zip(images, fits, strict=True) if fit == best]

"""The folders, label files and lists of images below a root, from which its splits are chosen."""

import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from ..formats.registry import (
    all_formats,
    fallback_format,
    format_of,
    holds_objects,
    image_stems,
    label_suffixes,
)
from ..io.folders import IMAGE_LIST, IMAGE_SUFFIXES, is_sidecar, is_subfolder, list_names, stem_of
from .image_lists import is_image_list
from .splits import PART_FOLDERS, is_inner_folder, split_word

_DEPTH = 6


@dataclass(eq=False)
class Candidate:
    """A folder, a label file for many images or an image list.

    Attributes:
        word: The split that its path names, if any.
        stems: Those of a folder's images or label files.
        group: The outermost folder round it, such as ``images`` or ``train``, whose subfolders
            belong together.
        is_export: It has labels of a suffix's usual format, which tools export beside their own.
    """

    path: Path
    word: str | None
    stems: set[str] = field(default_factory=set)
    group: Path | None = None
    is_export: bool = False


class Candidates:
    """All that is found below ``root``.

    Only folders that are named like parts of a data set are searched in depth, unless
    ``everywhere`` is set.
    """

    def __init__(self, root: Path, everywhere: bool = False) -> None:
        self.root, self._everywhere = root, everywhere
        self.images: list[Candidate] = []
        self.labels: list[Candidate] = []
        self.lists: list[Candidate] = []
        self._other_texts: list[Path] = []
        self._sidecars: list[tuple[Path, Candidate]] = []
        # Most files are .txt, for which the suffix alone says that they are one image's labels.
        shared = {suffix for one in all_formats() if not one.per_image for suffix in one.suffixes}
        self._one_kind = set(filter(fallback_format, label_suffixes() - shared))
        self._scan(root, None, None, 0)
        self._settle_lists()
        # A COCO file is read before the files of the tool that exported it, as text files are.
        exported = {one.word for one in self.labels if one.is_export and not one.stems}
        self.labels = [one for one in self.labels if one.is_export or one.word not in exported]

    def _scan(self, folder: Path, word: str | None, group: Path | None, depth: int) -> None:
        images, labels = (Candidate(folder, word, set(), group) for _ in range(2))
        descend = depth == 0 or group or self._everywhere or is_inner_folder(folder.name)
        for name in list_names(folder, "data"):
            # Most entries are settled by their names, and a path takes long to make.
            stem, suffix = os.path.splitext(unicodedata.normalize("NFC", name))
            suffix = suffix.lower()
            if suffix in IMAGE_SUFFIXES:
                images.stems.add(stem)
                continue
            if suffix in self._one_kind and not is_sidecar(name):
                labels.stems.add(stem)
                labels.is_export = True
                if word is None and suffix == ".txt" and split_word(name):
                    self._other_texts.append(folder / name)
                continue
            path = folder / name
            if word is None and IMAGE_LIST.fullmatch(name):
                self.lists.append(Candidate(path, split_word(path.name)))
                self._sidecars.append((path, labels))
            elif format := format_of(path):
                if not format.per_image:
                    own = split_word(path.name) or word
                    self.labels.append(Candidate(path, own, is_export=format.fallback))
                    continue
                labels.stems.add(stem)
                labels.is_export |= format.fallback
            elif depth < _DEPTH and descend and is_subfolder(path) and _can_open(path):
                inner = split_word(path.name)
                outer = path if inner or is_inner_folder(path.name) else None
                outer = folder if PART_FOLDERS.fullmatch(path.name) else outer
                self._scan(path, inner or word, group or outer, depth + 1)
            elif is_sidecar(path.name):
                self._sidecars.append((path, labels))
        labels.stems = image_stems(labels.stems)
        self.images += [images] if images.stems else []
        self.labels += [labels] if labels.stems else []

    def _settle_lists(self) -> None:
        """Tell lists from label files where the name alone does not."""
        stems = set().union(*(place.stems for place in self.images))
        for path, folder in self._sidecars:
            if not folder.stems and stem_of(path) in stems and holds_objects(path):
                folder.stems.add(stem_of(path))
                self.labels.append(folder)
        folders = {place.path: place for place in self.labels}
        # Among label files, test.txt is no list if there is a test.jpg.
        for listed in list(self.lists):
            owners = [place for place in self.images if stem_of(listed.path) in place.stems]
            beside = folders.get(listed.path.parent)
            if beside and any(image.stems & beside.stems for image in owners):
                self.lists.remove(listed)
        words = {listed.word for listed in self.lists}
        for path in self._other_texts:
            if stem_of(path) not in stems and is_image_list(path):
                beside = folders[path.parent]
                beside.stems.discard(stem_of(path))
                if not beside.stems and beside in self.labels:
                    self.labels.remove(beside)
                if (word := split_word(path.name)) not in words:
                    self.lists.append(Candidate(path, word))


def with_word(places: list[Candidate], *words: str | None) -> list[Candidate]:
    """Return the candidates of the first of ``words`` that has any."""
    groups = ([place for place in places if place.word == word] for word in words)
    return next(filter(None, groups), [])


def _can_open(folder: Path) -> bool:
    return os.access(folder, os.R_OK | os.X_OK)

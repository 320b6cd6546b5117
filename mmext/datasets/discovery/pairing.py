"""Matching a split's images with their label files, and reading those."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PureWindowsPath

from mmext.utils import UserError
from mmext.utils.text import format_names

from ..formats import coco, dota, hrsc, voc, yolo
from ..formats.base import LabelFile
from ..formats.sniff import sniff_format
from ..io.folders import (
    IMAGE_SUFFIXES,
    LABEL_SUFFIXES,
    find_files,
    is_sidecar,
    list_folder,
    stem_of,
)
from ..problems import Problem, errors_in
from .splits import Split, listed_names, sibling_labels, validation_stems

_READERS = {
    "dota": (".txt", dota.read),
    "yolo": (".txt", yolo.read),
    "rolabelimg": (".xml", voc.read),
    "hrsc": (".xml", hrsc.read),
    "dior": (".xml", voc.read),
}
FORMATS = (*_READERS, "coco")


@dataclass
class Pairing:
    """One split's files, while they are being read.

    Attributes:
        format: One of ``FORMATS``, once it is known.
        pairs: Each image of the split, with its labels if it has any.
        unlabelled: The images without labels.
        orphans: The label files without an image; for COCO, the images that are missing.
    """

    split: Split
    format: str | None
    pairs: list[tuple[Path, LabelFile | None]] = field(default_factory=list)
    unlabelled: list[Path] = field(default_factory=list)
    orphans: list[Path] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    _unread: list[Path] = field(default_factory=list)
    _coco: coco.CocoFile | None = None

    def read(self) -> None:
        """Fill in the attributes.

        Raises:
            UserError: A folder or the image list is missing or empty, or the format is ambiguous.
        """
        labels = self.split.labels
        if labels is None:
            images = self._find(self.split.images, IMAGE_SUFFIXES, "image")
            self.pairs = [(images[stem], None) for stem in self._select(images)]
        elif self.format == "coco" or (self.format is None and _is_json(labels)):
            self.format = "coco"
            self._read_coco(labels)
        else:
            self._read_folder(labels)

    @cached_property
    def siblings(self) -> list[Path]:
        """The labels of the data set's other splits."""
        return sibling_labels(self.split.labels) if self.split.labels else []

    def all_files(self) -> list[LabelFile]:
        """Return the label files of every split of the data set, to find the classes in."""
        assert self.format is not None
        suffix, read = _READERS[self.format]
        paths = list(self._unread)
        for folder in self.siblings:
            # That split reports its own faults when it is read.
            with contextlib.suppress(UserError):
                paths += _label_files(folder, suffix)
        return [file for _, file in self.pairs if file] + [read(path) for path in paths]

    @cached_property
    def all_coco(self) -> list[coco.CocoFile]:
        """The COCO files of every split of the data set."""
        return [self._coco, *map(coco.read, self.siblings)] if self._coco else []

    def _report(self, severity: str, kind: str, message: str) -> None:
        self.problems.append(Problem(severity, message, kind))

    def _find(self, folder: Path, suffixes: Collection[str], kind: str) -> dict[str, Path]:
        own = [path for path in (self.split.images, self.split.labels) if path]
        expected = {*own, *(path.parent for path in own)}

        def report(text: str) -> None:
            # A folder with both images and labels is scanned twice, but warned of once.
            if kind == "image" or folder != self.split.images:
                self._report("warning", "folder", text)

        return find_files(folder, suffixes, kind, report, expected)

    def _select(self, stems: Collection[str]) -> list[str]:
        """Return the stems that the image list and the subset leave."""
        chosen = list(stems)
        if path := self.split.image_list:
            listed = listed_names(path)
            chosen = [stem for stem in stems if stem in listed]
            if missing := [f"{s[:80]} (line {n})" for s, n in listed.items() if s not in stems]:
                self._report(
                    "error",
                    "no-image",
                    f"{path}: {len(missing)} name(s) have no image in {self.split.images}: "
                    f"{format_names(missing)}. Add the images, or delete the lines.",
                )
            if not listed:
                raise UserError(
                    f"The data set is empty: {path} names no image. List one on each line."
                )
        if self.split.subset and chosen:
            val = validation_stems(chosen)
            chosen = [stem for stem in chosen if (stem in val) == (self.split.subset == "val")]
            if not chosen:
                raise UserError(
                    f"{self.split.images} has one image, so none can be held out. Add more."
                )
        return chosen

    def _read_folder(self, folder: Path) -> None:
        images = self._find(self.split.images, IMAGE_SUFFIXES, "image")
        suffixes = {_READERS[self.format][0]} if self.format else _suffixes(folder, images)
        labels = {
            stem: path
            for stem, path in self._find(folder, suffixes, "label").items()
            if stem in images or not is_sidecar(path.name)
        }
        if self.format is None:
            blank = "rolabelimg" if suffixes == {".xml"} else None
            self.format = sniff_format(list(labels.values())) or blank or self._sibling_format()
        read = _READERS[self.format][1]
        chosen = self._select(images)
        self.pairs = [(images[s], read(labels[s]) if s in labels else None) for s in chosen]
        self._unread = [labels[stem] for stem in labels.keys() - set(chosen)]
        self.unlabelled = [image for image, file in self.pairs if file is None]
        # The two subsets of a folder would each report the same files.
        if not self.split.image_list and self.split.subset != "val":
            self.orphans = [path for stem, path in labels.items() if stem not in images]
        if self.orphans:
            self._report(
                "error",
                "no-image",
                f"{folder}: {len(self.orphans)} label file(s) have no image of the same name in "
                f"{self.split.images}: {_names(self.orphans)}. Add the images, or move these files "
                "away.",
            )
        if self.unlabelled:
            self._report(
                "warning",
                "no-label",
                f"{self.split.images}: {len(self.unlabelled)} image(s) have no label file in "
                f"{folder} and count as having no objects: {_names(self.unlabelled)}. An empty "
                "label file says so without a warning.",
            )

    def _sibling_format(self) -> str:
        """Return the format for text files without objects, which decides how classes are found."""
        for folder in self.siblings:
            with contextlib.suppress(UserError):
                if found := sniff_format(_label_files(folder, ".txt")):
                    return found
        return "dota"

    def _read_coco(self, path: Path) -> None:
        folder = self.split.images
        present = {
            stem_of(image) + image.suffix.lower(): image
            for image in list_folder(folder, "image")
            if image.suffix.lower() in IMAGE_SUFFIXES
        }
        self._coco = file = coco.read(path)
        self.problems += file.problems
        found: dict[str, tuple[Path, LabelFile]] = {}
        for name, labels in file.images.items():
            image = _locate(name, folder, present)
            if image is None:
                self.orphans.append(folder / name)
            elif (first := found.setdefault(stem_of(image), (image, labels)))[1] is not labels:
                self._report(
                    "error",
                    "image",
                    f"{path}: {first[0]} and {name} have the same name but for the folder or the "
                    "suffix, and results are kept by that name. Rename one.",
                )
        self.pairs = [found[stem] for stem in self._select(sorted(found))]
        if self.orphans:
            self._report(
                "error",
                "no-image",
                f"{path}: {len(self.orphans)} image(s) are not in {folder}: "
                f"{_names(self.orphans)}. Add them, or correct their file_name.",
            )
        unlisted = set(present.values()) - {image for image, _ in found.values()}
        if not file.images and not errors_in(file.problems):
            raise UserError(f"The data set is empty: {path} lists no images. Export it again.")
        if unlisted and file.images:
            # The splits may share one image folder.
            others = (name for other in self.all_coco[1:] for name in other.images)
            self.unlabelled = sorted(unlisted - {_locate(name, folder, present) for name in others})
        if self.unlabelled:
            self._report(
                "warning",
                "no-label",
                f"{folder}: {len(self.unlabelled)} image(s) are not listed in {path} and are left "
                f"out: {_names(self.unlabelled)}. List them to use them as images without objects.",
            )


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json" and not path.is_dir()


def _names(paths: list[Path]) -> str:
    return format_names([path.name[:200] for path in paths])


def _label_files(folder: Path, suffix: str) -> list[Path]:
    paths = list_folder(folder, "label")
    return [path for path in paths if path.suffix.lower() == suffix and not is_sidecar(path.name)]


def _suffixes(folder: Path, images: Collection[str]) -> Collection[str]:
    """Return the suffix of the folder's label files, or all suffixes if it has none."""
    files = {suffix: _label_files(folder, suffix) for suffix in sorted(LABEL_SUFFIXES)}
    paired = [key for key, paths in files.items() if any(stem_of(path) in images for path in paths)]
    if len(paired) > 1:
        raise UserError(
            f"{folder} has both .txt and .xml files for its images. Move one kind away, or say "
            "which to read, as in format='rolabelimg'."
        )
    return set(paired or [key for key, paths in files.items() if paths][:1] or LABEL_SUFFIXES)


def _locate(name: str, folder: Path, present: dict[str, Path]) -> Path | None:
    """Find a COCO ``file_name``, which may be a path on the machine where it was labelled."""
    written = PureWindowsPath(name)
    if len(written.parts) > 1 and not written.anchor and ".." not in written.parts:
        nested = folder.joinpath(*written.parts)
        if os.path.isfile(nested):
            return nested
    return present.get(stem_of(Path(written.name)) + written.suffix.lower())

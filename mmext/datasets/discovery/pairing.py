"""Matching a split's images with their label files, and reading those."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PureWindowsPath

from mmext.utils import UserError
from mmext.utils.text import format_names

from ..formats.base import LabelFile
from ..formats.label_format import LabelFormat
from ..formats.registry import fallback_format, format_of, label_suffixes, sniff_format
from ..formats.sample import FileSample
from ..io.folders import IMAGE_SUFFIXES, find_files, is_sidecar, list_folder, stem_of
from ..problems import Problem, errors_in
from .splits import Split, listed_names, sibling_labels, validation_stems


@dataclass
class Pairing:
    """One split's files, while they are being read.

    Attributes:
        format: That of the labels, once it is known.
        pairs: Each image of the split, with its labels if it has any.
        unlabelled: The images without labels.
        orphans: The label files without an image; or the missing images that a file names.
    """

    split: Split
    format: LabelFormat | None
    pairs: list[tuple[Path, LabelFile | None]] = field(default_factory=list)
    unlabelled: list[Path] = field(default_factory=list)
    orphans: list[Path] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    _unread: list[Path] = field(default_factory=list)
    _whole: LabelFile | None = None

    def read(self) -> None:
        """Fill in the attributes.

        Raises:
            UserError: A folder or the image list is missing or empty, or the format is ambiguous.
        """
        labels = self.split.labels
        if labels is None:
            images = self._find(self.split.images, IMAGE_SUFFIXES, "image")
            self.pairs = [(images[stem], None) for stem in self._select(images)]
        elif whole := self._format_of_whole(labels):
            self.format = whole
            self._read_whole(labels, whole)
        else:
            self._read_folder(labels)

    @cached_property
    def siblings(self) -> list[Path]:
        """The labels of the data set's other splits."""
        return sibling_labels(self.split.labels) if self.split.labels else []

    @cached_property
    def all_files(self) -> list[LabelFile]:
        """The label files of every split of the data set, to find the classes in."""
        assert self.format is not None
        if self._whole:
            return [self._whole, *map(self.format.load, self.siblings)]
        paths = list(self._unread)
        for folder in self.siblings:
            # That split reports its own faults when it is read.
            with contextlib.suppress(UserError):
                paths += _label_files(folder, self.format.suffixes)
        return [file for _, file in self.pairs if file] + list(map(self.format.load, paths))

    def _format_of_whole(self, labels: Path) -> LabelFormat | None:
        """Return the format, if ``labels`` is one file for all the images."""
        if self.format:
            return None if self.format.per_image else self.format
        if labels.is_dir():
            return None
        found = sniff_format([labels], per_image=False)
        return found or fallback_format(labels.suffix.lower(), per_image=False)

    def _report(self, severity: str, kind: str, message: str) -> None:
        self.problems.append(Problem(severity, message, kind))

    def _find(
        self, folder: Path, suffixes: Collection[str], kind: str, usual: Collection[str] = ()
    ) -> dict[str, Path]:
        own = [path for path in (self.split.images, self.split.labels) if path]
        expected = {*own, *(path.parent for path in own)}

        def report(text: str) -> None:
            # A folder with both images and labels is scanned twice, but warned of once.
            if kind == "image" or folder != self.split.images:
                self._report("warning", "folder", text)

        def is_expected(path: Path) -> bool:
            # Images and labels may share a folder.
            suffix = path.suffix.lower()
            return suffix in usual or path in expected or bool(fallback_format(suffix))

        return find_files(folder, suffixes, kind, report, is_expected)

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
        suffixes = self.format.suffixes if self.format else _suffixes(folder, self.split.images)
        images = self._find(self.split.images, IMAGE_SUFFIXES, "image", suffixes)
        files = [
            path
            for stem, path in self._find(folder, suffixes, "label").items()
            if stem in images or _is_label_file(path, self.format)
        ]
        self.format = format = self.format or sniff_format(files) or self._blank_format(suffixes)
        labels = {format.image_stem(path): path for path in files}
        read = format.load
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

    def _blank_format(self, suffixes: Collection[str]) -> LabelFormat:
        """Return the format for files without objects, which decides how classes are found."""
        for folder in self.siblings:
            with contextlib.suppress(UserError):
                if found := sniff_format(_label_files(folder, suffixes)):
                    return found
        if found := next(filter(None, map(fallback_format, suffixes)), None):
            return found
        raise UserError(
            f"{self.split.labels}: no format recognises the files. Name theirs, with format=... "
            "in a config or a command's --format, to be told what is wrong with them."
        )

    def _read_whole(self, path: Path, format: LabelFormat) -> None:
        folder = self.split.images
        present = {
            stem_of(image) + image.suffix.lower(): image
            for image in list_folder(folder, "image")
            if image.suffix.lower() in IMAGE_SUFFIXES
        }

        def locate(name: str) -> Path | None:
            places = (_locate(one, folder, present) for one in format.image_names(name))
            return next(filter(None, places), None)

        self._whole = file = format.load(path)
        self.problems += file.problems
        found: dict[str, tuple[Path, LabelFile]] = {}
        for name, labels in file.images.items():
            image = locate(name)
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
            others = (name for other in self.all_files[1:] for name in other.images)
            self.unlabelled = sorted(unlisted - set(map(locate, others)))
        if self.unlabelled:
            self._report(
                "warning",
                "no-label",
                f"{folder}: {len(self.unlabelled)} image(s) are not listed in {path} and are left "
                f"out: {_names(self.unlabelled)}. List them to use them as images without objects.",
            )


def _names(paths: list[Path]) -> str:
    return format_names([path.name[:200] for path in paths])


def _is_label_file(path: Path, format: LabelFormat | None) -> bool:
    """Tell a file for one image from the others with its suffix."""
    if format and not is_sidecar(path.name) and format.recognise(FileSample(path)):
        return True
    found = format_of(path)
    return bool(found and found.per_image)


def _label_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    paths = list_folder(folder, "label")
    return [path for path in paths if path.suffix.lower() in suffixes and not is_sidecar(path.name)]


def _suffixes(folder: Path, image_folder: Path) -> Collection[str]:
    """Return the suffix of the folder's label files, or all suffixes if it has none."""
    images = {
        stem_of(path)
        for path in list_folder(image_folder, "image")
        if path.suffix.lower() in IMAGE_SUFFIXES
    }
    known = label_suffixes()
    present: set[str] = set()
    paired: set[str] = set()
    for path in list_folder(folder, "label"):
        if (suffix := path.suffix.lower()) in known and suffix not in paired:
            has_image = stem_of(path) in images
            if (has_image or suffix not in present) and _is_label_file(path, None):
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


def _locate(name: str, folder: Path, present: dict[str, Path]) -> Path | None:
    """Find an image by a name that may be a path on the machine where it was labelled."""
    written = PureWindowsPath(name)
    if len(written.parts) > 1 and not written.anchor and ".." not in written.parts:
        nested = folder.joinpath(*written.parts)
        if os.path.isfile(nested):
            return nested
    return present.get(stem_of(Path(written.name)) + written.suffix.lower())

"""Matching a split's images with their label files, and reading those."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from mmext.utils import UserError
from mmext.utils.text import format_names

from ..formats.base import LabelFile
from ..formats.label_format import LabelFormat
from ..formats.registry import fallback_format, sniff_format
from ..io.folders import IMAGE_SUFFIXES, find_files, stem_of
from ..problems import Problem, errors_in
from .label_files import is_label_file, label_files, suffixes_in
from .named_images import NamedImages
from .selection import select_images
from .splits import Split, parts_of, sibling_labels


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
    _wholes: dict[Path, LabelFile] = field(default_factory=dict)

    def read(self) -> None:
        """Fill in the attributes.

        Raises:
            UserError: A folder or the image list is missing or empty, or the format is ambiguous.
        """
        labels = self.split.labels
        if labels and (whole := self._format_of_whole(labels)):
            self.format = whole
            self._read_wholes(whole)
        else:
            self._read_folders()

    @cached_property
    def parts(self) -> list[Split]:
        """The split's folders."""
        return parts_of(self.split)

    @cached_property
    def siblings(self) -> list[Path]:
        """The labels of the data set's other splits."""
        own = dict.fromkeys(part.labels for part in self.parts if part.labels)
        others = (path for labels in own for path in sibling_labels(labels) if path not in own)
        return list(dict.fromkeys(others))

    @cached_property
    def all_files(self) -> list[LabelFile]:
        """The label files of every split of the data set, to find the classes in."""
        assert self.format is not None
        if self._wholes:
            return [*self._wholes.values(), *map(self.format.load, self.siblings)]
        paths = list(self._unread)
        for folder in self.siblings:
            # That split reports its own faults when it is read.
            with contextlib.suppress(UserError):
                paths += label_files(folder, self.format.suffixes, self.split.recursive)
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
        self, part: Split, kind: str, suffixes: Collection[str], usual: Collection[str] = ()
    ) -> dict[str, Path]:
        folder = part.labels if kind == "label" and part.labels else part.images

        def report(text: str) -> None:
            # A folder with both images and labels is scanned twice, but warned of once.
            if kind == "image" or folder != part.images:
                self._report("warning", "folder", text)

        def is_expected(path: Path) -> bool:
            # Images and labels may share a folder.
            suffix = path.suffix.lower()
            if suffix in usual or fallback_format(suffix):
                return True
            own = (place for one in self.parts for place in (one.images, one.labels) if place)
            return any(place.is_relative_to(path) for place in own)

        return find_files(folder, suffixes, kind, report, is_expected, part.recursive)

    def _read_folders(self) -> None:
        first = self.split
        suffixes: Collection[str] = ()
        if first.labels:
            suffixes = self.format.suffixes if self.format else suffixes_in(first.labels, first)
        images = {part: self._find(part, "image", IMAGE_SUFFIXES, suffixes) for part in self.parts}
        labels, orphans = self._match_labels(images, suffixes) if first.labels else ({}, {})
        found = {part: list(paths.values()) for part, paths in images.items()}
        chosen = select_images(found, first.subset, self.problems)
        if not first.labels or not self.format:
            self.pairs = [(image, None) for image in chosen]
            return
        read = self.format.load
        self.pairs = [(one, read(labels.pop(one)) if one in labels else None) for one in chosen]
        self._unread = [*labels.values(), *orphans]
        self.unlabelled = [image for image, file in self.pairs if file is None]
        # The two subsets of a folder would each report the same files.
        if first.subset != "val":
            self.orphans = [path for path, part in orphans.items() if not part.image_list]
        if self.orphans:
            part = orphans[self.orphans[0]]
            self._report(
                "error",
                "no-image",
                f"{part.labels}: {len(self.orphans)} label file(s) have no image of the same name "
                f"in {part.images}: {_names(self.orphans, part.labels)}. Add the images, or move "
                "these files away.",
            )
        # Where most images lack a file, they more likely wait for labels.
        are_background = self.format.omits_empty and 2 * len(self.unlabelled) <= len(chosen)
        if self.unlabelled and not are_background:
            part = next(part for part, paths in found.items() if self.unlabelled[0] in paths)
            self._report(
                "warning",
                "no-label",
                f"{part.images}: {len(self.unlabelled)} image(s) have no label file"
                f"{f' in {part.labels}' if part.labels else ''} and count as having no objects: "
                f"{_names(self.unlabelled, part.images)}. An empty label file says so without a "
                "warning.",
            )

    def _match_labels(
        self, images: dict[Split, dict[str, Path]], suffixes: Collection[str]
    ) -> tuple[dict[Path, Path], dict[Path, Split]]:
        """Find the format. Return each image's label file, and the other files with their part."""
        files = {
            part: {
                key: path
                for key, path in self._find(part, "label", suffixes).items()
                if key in images[part] or is_label_file(path, self.format)
            }
            for part in self.parts
            if part.labels
        }
        paths = {path: part for part, own in files.items() for path in own.values()}
        self.format = format = self.format or sniff_format(paths) or self._blank_format(suffixes)
        labels = {}
        for part, own in files.items():
            for key, path in own.items():
                subfolder, slash, name = key.rpartition("/")
                if image := images[part].get(key):
                    labels[image] = path
                elif image := images[part].get(subfolder + slash + format.image_stem(name)):
                    labels.setdefault(image, path)
        used = set(labels.values())
        return labels, {path: part for path, part in paths.items() if path not in used}

    def _blank_format(self, suffixes: Collection[str]) -> LabelFormat:
        """Return the format for files without objects, which decides how classes are found."""
        for folder in self.siblings:
            with contextlib.suppress(UserError):
                if found := sniff_format(label_files(folder, suffixes, self.split.recursive)):
                    return found
        if found := next(filter(None, map(fallback_format, suffixes)), None):
            return found
        raise UserError(
            f"{self.split.labels}: no format recognises the files. Name theirs, with format=... "
            "in a config or a command's --format, to be told what is wrong with them."
        )

    def _read_wholes(self, format: LabelFormat) -> None:
        for path in dict.fromkeys(part.labels for part in self.parts if part.labels):
            self._wholes[path] = format.load(path)
            self.problems += self._wholes[path].problems
        found = {part: self._match_images(part, format) for part in self.parts}
        ordered = {part: sorted(own, key=stem_of) for part, own in found.items()}
        labels = {image: file for own in found.values() for image, file in own.items()}
        chosen = select_images(ordered, self.split.subset, self.problems)
        self.pairs = [(image, labels[image]) for image in chosen]

    def _match_images(self, part: Split, format: LabelFormat) -> dict[Path, LabelFile | None]:
        """Return the images that a part's file names, with their labels."""
        folder, path, named = part.images, part.labels, NamedImages(part, format)
        if path is None:
            return dict.fromkeys(named.own)
        file = self._wholes[path]
        found: dict[Path, LabelFile | None] = {}
        missing = []
        for name, labels in format.listed_images(file, folder).items():
            if not (images := named.find(name)):
                missing.append(folder / name)
            elif images[0] in named.elsewhere:
                continue
            elif len(images) > 1 or found.setdefault(images[0], labels) is not labels:
                fault = f"could be {images[0]} or {images[-1]}"
                fault = fault if len(images) > 1 else f"and another entry both lead to {images[0]}"
                remedy = f"Give each image its path from {folder}"
                self._report("error", "image", f"{path}: {name} {fault}. {remedy}.")
        if not file.images and not errors_in(file.problems):
            raise UserError(f"The data set is empty: {path} lists no images. Export it again.")
        # A list of images, or another part, may take some from a file that serves all.
        if missing and not part.image_list and [one.labels for one in self.parts].count(path) == 1:
            self.orphans += missing
            self._report(
                "error",
                "no-image",
                f"{path}: {len(missing)} image(s) are not in {folder}: {_names(missing, folder)}. "
                "Add them, or correct their file_name.",
            )
        unlisted = set(named.own).difference(found) if file.images else set()
        if unlisted:
            # The splits may share one image folder.
            others = (
                name for other in self.all_files if other is not file for name in other.images
            )
            unlisted.difference_update(*map(named.find, others))
        if unlisted:
            self.unlabelled += sorted(unlisted)
            self._report(
                "warning",
                "no-label",
                f"{folder}: {len(unlisted)} image(s) are not listed in {path} and are left out: "
                f"{_names(sorted(unlisted), folder)}. List them to use them as images without "
                "objects.",
            )
        return found


def _names(paths: list[Path], folder: Path | None) -> str:
    """Name files by their paths from ``folder``, or in full if they are elsewhere."""
    inner = (p.relative_to(folder) if folder and p.is_relative_to(folder) else p for p in paths)
    return format_names([path.as_posix()[-200:] for path in inner])

"""Where a split's files are, which of them it uses, and which other splits belong with it."""

import hashlib
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmext.utils import UserError

from ..tiling import TILE_SUFFIX

HELD_OUT = 0.2
"""The share of a folder's images in ``subset='val'``."""

IMAGE_FOLDERS = re.compile(r"(?:jpeg|png|all)?(?:images?|imgs?)(?![a-z])", re.I)
LABEL_FOLDERS = re.compile(
    r"oriented bounding boxes|(?:label(?:s|txt|xmls?)?|ann(?:otations?|files|s)?|xmls?)(?![a-z])",
    re.I,
)

PART_FOLDERS = re.compile(r"part[ _-]?\d+", re.I)
"""The folders into which a download is cut, as DOTA's is."""

# The word stands apart, or before one that says what it is of, as in TrainSet.
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:trainval|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)"
    r"(?=(?:set|data|dataset|images?|imgs?|labels?|list)?(?![a-z]))",
    re.I,
)
# Tiles of one image (P1__1024__0___824), and Roboflow's augmented copies of one.
_DERIVED = re.compile(rf"{TILE_SUFFIX}$|\.rf\.[0-9a-f]+$")


@dataclass(frozen=True)
class Split:
    """Where one split's files are.

    Args:
        images: The image folder.
        labels: The label folder or a COCO file; None for a split without labels.
        image_list: A text file that names the images to use, one on a line; None for all.
            A folder stands for the names of its files.
        subset: ``'val'`` for a fifth of the images, ``'train'`` for the rest. A hash of each name
            decides, so the parts are the same on any machine, and when images are added.
        recursive: Read the subfolders of ``images`` too, with their labels in those of ``labels``.
        more: Further parts of the split, each with its own folders and list of images.
        class_list: The file that names the classes, if it is not found near the labels.
    """

    images: Path
    labels: Path | None = None
    image_list: Path | None = None
    subset: str | None = None
    recursive: bool = False
    more: tuple["Split", ...] = ()
    class_list: Path | None = None

    def __post_init__(self) -> None:
        if self.subset not in (None, "train", "val"):
            raise UserError(f"subset must be 'train', 'val' or None, got {self.subset!r}.")

    def dataset_args(self, root: str | os.PathLike[str]) -> dict[str, Any]:
        """Describe this split as a config would.

        Args:
            root: The ``data_root``. Paths inside it become relative to it.

        Returns:
            Keyword arguments for :class:`OrientedDataset`.
        """

        def below(path: Path) -> str:
            inside = path.absolute().is_relative_to(Path(root).absolute())
            return Path(os.path.relpath(path, root) if inside else path.absolute()).as_posix()

        def describe(part: Split) -> dict[str, Any]:
            arguments = {
                "ann_file": below(part.labels) if part.labels else "",
                "data_prefix": {"img_path": below(part.images)},
                "image_list": part.image_list and below(part.image_list),
                "subset": part.subset,
                "recursive": part.recursive or None,
                "more": list(map(describe, part.more)) or None,
                "class_list": part.class_list and below(part.class_list),
            }
            return {key: value for key, value in arguments.items() if value is not None}

        return {"data_root": os.fspath(root), **describe(self)}


def parts_of(split: Split) -> list[Split]:
    """Return a split's own folders and its further parts, each without ``more``."""
    return [replace(split, more=()), *(part for one in split.more for part in parts_of(one))]


def join_splits(parts: Sequence[Split]) -> Split:
    """Return one split of these parts. It has ``labels`` if any of them has."""
    first, *others = sorted(dict.fromkeys(parts), key=lambda part: part.labels is None)
    return replace(first, more=tuple(others))


def split_word(name: str) -> str | None:
    """Return ``'train'``, ``'trainval'``, ``'val'`` or ``'test'`` if a file's name says so."""
    match = _SPLIT_WORD.search(name)
    word = match[0].lower() if match else ""
    return next((key for key in ("trainval", "train", "val", "test") if word.startswith(key)), None)


def is_inner_folder(name: str) -> bool:
    """Tell whether a folder of this name is a part of a data set, rather than the whole."""
    return bool(
        _SPLIT_WORD.match(name)
        or IMAGE_FOLDERS.match(name)
        or LABEL_FOLDERS.match(name)
        or PART_FOLDERS.fullmatch(name)
        or re.fullmatch(r"fulldataset|imagesets|obj_[a-z]+_data", name, re.I)
    )


def sibling_labels(labels: Path) -> list[Path]:
    """Return the other splits' labels: the paths that differ only in words such as ``val``.

    So ``train/labelTxt`` has ``valid/labelTxt``, and ``train2017.json`` has ``val2017.json``.
    """
    parts = Path(os.path.abspath(labels)).parts
    outer = max(1, len(parts) - 3)
    paths = [Path(*parts[:outer])]
    for part in parts[outer:]:
        if not split_word(part):
            paths = [path / part for path in paths]
            continue
        pattern = _SPLIT_WORD.sub("*", part).lower()
        paths = [
            path / name
            for path in paths
            if os.access(path, os.R_OK) and path.is_dir()
            for name in sorted(os.listdir(path))
            if _SPLIT_WORD.sub("*", name).lower() == pattern
        ]
    return [path for path in paths if path != Path(*parts) and os.path.exists(path)]


def validation_stems(stems: Collection[str]) -> set[str]:
    """Return the stems of ``subset='val'``. Given two or more, neither subset is empty."""
    sources = {stem: _DERIVED.sub("", stem) for stem in stems}
    if len(set(sources.values())) < 2:
        sources = {stem: stem for stem in stems}
    draws = {
        stem: int.from_bytes(hashlib.sha256(os.fsencode(source)).digest()[:6], "big") / 2**48
        for stem, source in sources.items()
    }
    low, high = min(draws.values(), default=0), max(draws.values(), default=0)
    return {
        stem for stem, draw in draws.items() if draw < high and (draw < HELD_OUT or draw == low)
    }

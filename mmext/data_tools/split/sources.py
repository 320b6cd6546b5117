"""The images and labels that ``mmext split`` cuts, by the folder that their tiles go to."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mmext.datasets import LabelledImage, Split, find_splits, read_split
from mmext.datasets.discovery.splits import split_word
from mmext.datasets.discovery.unread_labels import unread_labels
from mmext.datasets.formats.registry import load_format
from mmext.datasets.io.image_files import distinct_names
from mmext.datasets.labels import class_key
from mmext.datasets.problems import raise_errors
from mmext.utils import UserError
from mmext.utils.files import PathLike


@dataclass(frozen=True)
class Source:
    """An image to cut.

    Attributes:
        name: What its tiles' names begin with. No other image of its folder has it.
        classes: The names of its labels' class ids, or None if its split has no labels.
    """

    image: LabelledImage
    name: str
    classes: tuple[str, ...] | None


def read_sources(
    folders: Iterable[PathLike | Split], format: str | None, classes: Sequence[str] | None
) -> tuple[dict[str, list[Source]], tuple[str, ...]]:
    """Return the images by subfolder of the output, which may be ``''``, and all their classes.

    Raises:
        UserError: A label is broken, or images with and without labels would share a folder.
    """
    load_format(format)
    groups: dict[str, list[Source]] = {}
    spellings: dict[str, str] = {}
    for subfolder, splits in _group_by_subfolder(folders).items():
        _require_all_or_none_labelled(splits)
        images: dict[str, tuple[LabelledImage, tuple[str, ...] | None]] = {}
        for split in splits:
            found = read_split(split, format=format, classes=classes)
            found.raise_errors()
            # Folders may spell and number their classes differently, so they are joined by name.
            names = tuple(spellings.setdefault(class_key(name), name) for name in found.classes)
            for image in found.images:
                place = os.path.join(os.path.realpath(image.path.parent), image.path.name)
                images.setdefault(place, (image, names if split.labels else None))
        stems = distinct_names([image.path for image, _ in images.values()])
        groups[subfolder] = [
            Source(image, stem, names)
            for (image, names), stem in zip(images.values(), stems, strict=True)
        ]
    return groups, tuple(spellings.values())


def _group_by_subfolder(folders: Iterable[PathLike | Split]) -> dict[str, list[Split]]:
    found = [*map(_splits_of, folders)]
    if not found:
        raise UserError("There is nothing to cut. Name a folder of images and labels.")
    separate = any(len(splits) > 1 for splits in found)
    groups: dict[str, list[Split]] = {}
    for splits in found:
        for key, split in splits.items():
            groups.setdefault(key if separate else "", []).append(split)
    return groups


def _splits_of(source: PathLike | Split) -> dict[str, Split]:
    if isinstance(source, Split):
        return {source.subset or "train": source}
    folder = Path(source).expanduser()
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name the one that holds the images and labels.")
    splits, word = find_splits(folder), split_word(folder.absolute().name)
    raise_errors(unread_labels(folder, splits.values()))
    # find_splits calls a lone split `train`, even if its folder is named val or test.
    return {word: splits["train"]} if [*splits] == ["train"] and word in ("val", "test") else splits


def _require_all_or_none_labelled(splits: Sequence[Split]) -> None:
    by_labels = {split.labels is not None: split.images for split in splits}
    if len(by_labels) > 1:
        raise UserError(
            f"{by_labels[True]} has labels and {by_labels[False]} has none, so in one folder the "
            "tiles of the second would count as having no objects. Split each into its own folder."
        )

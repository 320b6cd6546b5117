"""Finding the splits in a folder, in the layouts that data sets and labelling tools use."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mmext.utils import UserError
from mmext.utils.text import format_names

from ..formats.registry import format_of
from ..io.folders import IMAGE_SUFFIXES, list_folder, stem_of
from .data_yaml import describes_data, keys_of, read_yaml
from .splits import IMAGE_FOLDERS, LABEL_FOLDERS, Split, is_inner_folder, listed_names, split_word

_WORDS = {"train": ("train", "trainval"), "val": ("val",), "test": ("test",)}
_IMAGE_LIST = re.compile(r"(?:autosplit_)?(?:trainval|train|val|valid|test)\.txt", re.I)


@dataclass
class _Candidate:
    """A folder, a COCO file or an image list, with the split that its path names, if any."""

    path: Path
    word: str | None
    stems: set[str] = field(default_factory=set)


@dataclass
class _Contents:
    images: list[_Candidate] = field(default_factory=list)
    labels: list[_Candidate] = field(default_factory=list)
    lists: list[_Candidate] = field(default_factory=list)


def find_splits(folder: str | os.PathLike[str]) -> dict[str, Split]:
    """Find a data set's splits, in any layout that ``docs/reference/data.md`` shows.

    Args:
        folder: The data set's root.

    Returns:
        The splits, under those of ``'train'``, ``'val'`` and ``'test'`` that it has. Files that no
        path assigns to a split are ``'train'``.

    Raises:
        UserError: There are no images, or two folders could equally be one split's.

    Example:
        >>> from mmext.datasets import generate_scenes
        >>> generate_scenes("scenes/train", 2, seed=0)
        >>> find_splits("scenes")["train"].labels.as_posix()
        'scenes/train/labelTxt'
    """
    root = Path(folder)
    contents = _Contents()
    _scan_folder(root, None, 0, contents)
    _drop_false_image_lists(contents)
    declared = dict(declared_splits(root))
    splits = {}
    for key, words in _WORDS.items():
        found = (_split_for_word(contents, word) for word in words)
        if split := declared.get(key) or next(filter(None, found), None):
            splits[key] = split
    if "train" not in splits:
        rest = _pair(_with_word(contents.images, None), _with_word(contents.labels, None))
        taken = {split.images for split in splits.values()}
        # A COCO file lists its images, so it may share their folder with another.
        if rest and (
            not splits or (rest.labels and (rest.images not in taken or rest.labels.is_file()))
        ):
            splits = {"train": rest, **splits}
    if not splits:
        names = [path.name for path in list_folder(root, "data")]
        raise UserError(
            f"Found no images in {root.absolute()}, which holds "
            f"{format_names(names) or 'nothing'}. Give the folder that has the images and labels, "
            "or the train and val folders."
        )
    return splits


def _scan_folder(folder: Path, word: str | None, depth: int, contents: _Contents) -> None:
    images, labels = _Candidate(folder, word), _Candidate(folder, word)
    for path in list_folder(folder, "data"):
        suffix = path.suffix.lower()
        if suffix in IMAGE_SUFFIXES:
            images.stems.add(stem_of(path))
        elif _IMAGE_LIST.fullmatch(path.name) and word is None:
            contents.lists.append(_Candidate(path, split_word(path.name)))
        elif format := format_of(path):
            if format.per_image:
                labels.stems.add(stem_of(path))
            else:
                contents.labels.append(_Candidate(path, split_word(path.name) or word))
        elif (
            depth < 3
            and (depth == 0 or is_inner_folder(folder.name) or word)
            and path.name != "__MACOSX"
            and os.path.isdir(path)
            and os.access(path, os.R_OK | os.X_OK)
        ):
            _scan_folder(path, split_word(path.name) or word, depth + 1, contents)
    contents.images += [images] if images.stems else []
    contents.labels += [labels] if labels.stems else []


def _drop_false_image_lists(contents: _Contents) -> None:
    """Among label files, ``test.txt`` is no image list if there is a ``test.jpg``."""
    for listed in list(contents.lists):
        owners = [place for place in contents.images if stem_of(listed.path) in place.stems]
        beside = [place for place in contents.labels if place.path == listed.path.parent]
        if any(image.stems & label.stems for image in owners for label in beside):
            contents.lists.remove(listed)


def _with_word(places: list[_Candidate], *words: str | None) -> list[_Candidate]:
    """Return the candidates of the first of ``words`` that has any."""
    groups = ([place for place in places if place.word == word] for word in words)
    return next(filter(None, groups), [])


def _split_for_word(contents: _Contents, word: str) -> Split | None:
    images, labels = _with_word(contents.images, word), _with_word(contents.labels, word)
    # DIOR keeps the images of train and val in one folder, and HRSC2016 those of all splits.
    shared = _with_word(contents.images, *(["trainval"] if word != "test" else []), None)
    if lists := _with_word(contents.lists, word):
        listed = min(
            lists, key=lambda place: (place.path.parent.name != "Main", len(place.path.parts))
        )
        common = _with_word(contents.labels, None, "trainval")
        # HRSC2016 also has a Train folder, with copies of the files of both train and val.
        if images and labels and common:
            names = listed_names(listed.path).keys()
            if whole := [place for place in shared if names and names <= place.stems]:
                images, labels = whole, []
        if (common and not labels) or not images:
            split = _pair(images or shared, labels or common)
            return split and Split(split.images, split.labels, listed.path)
    if labels and not images:
        split = _pair(shared, labels)
        if split and split.labels and split.labels.is_file():
            return split
        if any(LABEL_FOLDERS.match(part) for place in labels for part in place.path.parts[-2:]):
            raise UserError(
                f"Found the labels {labels[0].path} but no images for them. Put the images in a "
                "folder named images, laid out like the labels."
            )
    if images and not labels and (common := _with_word(contents.labels, None)):
        split = _pair(images, common)
        if split and split.labels:
            raise UserError(
                f"The labels of {split.images} are among those of other splits, in {split.labels}. "
                f"Give each split a label folder, or list its images in ImageSets/{word}.txt."
            )
    return _pair(images, labels)


def _pair(images: list[_Candidate], labels: list[_Candidate]) -> Split | None:
    """Choose an image folder and its labels, by the files they share, then the usual names."""
    options: list[tuple[tuple[int, ...], Path, Path | None]] = []
    for image in images:
        image_rank = _name_score(image.path, IMAGE_FOLDERS)
        options.append(((0, 0, image_rank), image.path, None))
        for label in labels:
            rank, is_file = _name_score(label.path, LABEL_FOLDERS), not label.stems
            if is_file:
                rank = 1 + label.path.name.startswith("instances")
            if is_file or rank or image.stems & label.stems:
                fit = 3 if image.stems & label.stems else 2 if is_file else 1
                beside = label.path in (image.path, image.path / label.path.name)
                options.append(((fit, rank, image_rank, beside), image.path, label.path))
    if not options:
        return None
    top = max(option[0] for option in options)
    best, *others = [option[1:] for option in options if option[0] == top]
    if others:
        first, second = next(
            pair for pair in zip(best, others[0], strict=True) if pair[0] != pair[1]
        )
        raise UserError(
            f"Cannot tell whether to use {first} or {second}. Move one away, give a folder "
            "further in, or name them in a config with ann_file and data_prefix."
        )
    return Split(*best)


def _name_score(path: Path, usual: re.Pattern[str]) -> int:
    """Score a folder's name: ``images`` or ``images/train``, then ``images_2``, then others."""
    plain_split = re.fullmatch(r"[a-z]+\d*", path.name, re.I) and split_word(path.name)
    name = path.parent.name if plain_split else path.name
    if usual.fullmatch(name):
        return 3
    return 2 if usual.match(name) else int(bool(usual.match(path.parent.name)))


def declared_splits(root: Path) -> Iterator[tuple[str, Split]]:
    """Yield the splits whose image folders Ultralytics' ``data.yaml`` names, if they are here."""
    for path in filter(describes_data, list_folder(root, "data")):
        keys = keys_of(read_yaml(path), path)
        for key in _WORDS:
            value = keys[key].value if key in keys else ""
            if isinstance(value, list):
                if len(value) > 1:
                    raise UserError(
                        f"{path}: {key} lists several folders. Put their files in one, or join "
                        "them in a config with ConcatDataset."
                    )
                value = getattr(value[0], "value", "") if value else ""
            if not isinstance(value, str) or not value:
                continue
            # Roboflow writes ../train/images for a folder that lies beside the file.
            parts = value.replace("\\", "/").removeprefix("../").split("/")
            images = root.joinpath(*parts)
            labels = root / "labels".join("/".join(parts).rsplit("images", 1))
            # Some exports give the training folder for every split.
            repeated = key != "train" and "train" in keys and keys["train"].value == value
            if "images" in parts and not repeated and all(map(os.path.isdir, (images, labels))):
                yield key, Split(images, labels)

"""Finding the splits in a folder, in the layouts that data sets and labelling tools use."""

import contextlib
import itertools
import os
from dataclasses import replace
from pathlib import Path

from mmext.utils import UserError
from mmext.utils.text import format_names

from ..formats.registry import format_of, sniff_format
from ..io.folders import IMAGE_LIST, IMAGE_SUFFIXES, is_subfolder, list_folder
from .candidates import Candidate, Candidates, with_word
from .choosing import choose
from .data_yaml import describes_data
from .declared import Declaration, find_declaration
from .image_lists import listed_images, listed_stem, path_parts
from .named_splits import declared_split, listed_split
from .splits import LABEL_FOLDERS, Split, is_inner_folder, parts_of, split_word

_WORDS = {"train": ("train", "trainval"), "val": ("val",), "test": ("test",)}
_MAX_WRAPPERS = 8


def find_splits(folder: str | os.PathLike[str]) -> dict[str, Split]:
    """Find a data set's splits, in any layout that ``docs/reference/data.md`` shows.

    Args:
        folder: The data set's root.

    Returns:
        The splits, under those of ``'train'``, ``'val'`` and ``'test'`` that it has. Files that no
        path assigns to a split are ``'train'``.

    Raises:
        UserError: There are no images, two folders could equally be one split's, or a
            ``data.yaml`` or a list of images cannot be followed.

    Example:
        >>> from mmext.datasets import generate_scenes
        >>> generate_scenes("scenes/train", 2, seed=0)
        >>> find_splits("scenes")["train"].labels.as_posix()
        'scenes/train/labelTxt'
    """
    root = unwrapped(Path(folder))
    splits = _splits_in(root)
    if not any(split.labels for split in splits.values()):
        splits = _splits_further_in(root) or splits
    if not splits:
        names = [path.name for path in list_folder(root, "data")]
        raise UserError(
            f"Found no images in {root.absolute()}, which holds "
            f"{format_names(names) or 'nothing'}. Give the folder that has the images and labels, "
            "or the train and val folders."
        )
    return splits


def unwrapped(root: Path) -> Path:
    """Return the data set in a folder that only wraps it, as unpacking an archive leaves one."""
    for _ in range(_MAX_WRAPPERS):
        entries = list_folder(root, "data")
        if any(map(_belongs_to_data, entries)):
            break
        folders = list(filter(is_subfolder, entries))
        if len(folders) != 1 or not _is_data_set(folders[0]):
            break
        root = folders[0]
    return root


def _belongs_to_data(path: Path) -> bool:
    if path.suffix.lower() in IMAGE_SUFFIXES or IMAGE_LIST.fullmatch(path.name):
        return True
    return bool(format_of(path)) or describes_data(path)


def _is_data_set(folder: Path) -> bool:
    """Tell a whole data set from a split or a folder of images, even if it is called test-1."""
    if not split_word(folder.name):
        return not is_inner_folder(folder.name)
    entries = list_folder(folder, "data")
    return any(describes_data(one) or (split_word(one.name) and one.is_dir()) for one in entries)


def _splits_in(root: Path, everywhere: bool = False) -> dict[str, Split]:
    found, declaration = Candidates(root, everywhere), find_declaration(root)
    splits = {}
    for key, words in _WORDS.items():
        if declaration and key in declaration.places:
            splits[key] = _with_classes(declared_split(declaration, key, found), declaration)
        elif split := next(filter(None, (_split_for_word(found, word) for word in words)), None):
            splits[key] = split
    if declaration and "test" in splits.keys() - declaration.places.keys():
        # A subfolder of the training images is not a split, whatever it is called.
        test, training = splits["test"].images, declaration.places.get("train", [])
        if any(place in test.parents for place in training):
            del splits["test"]
    if "train" not in splits:
        labels = with_word(found.labels, None)
        rest = choose(with_word(found.images, None), labels, all_parts=_are_classes(labels))
        taken = {part.images for split in splits.values() for part in parts_of(split)}
        # A COCO file lists its images, so it may share their folder with another.
        if rest and (
            not splits or (rest.labels and (rest.images not in taken or rest.labels.is_file()))
        ):
            splits = {"train": rest, **splits}
    if not found.images and not everywhere and any(not one.stems for one in found.labels):
        return splits or _splits_in(root, everywhere=True)
    return splits


def _are_classes(labels: list[Candidate]) -> bool:
    """Tell whether several label folders hold a class each, and so are no splits."""
    folders = [place.path for place in labels if place.stems]
    # The reader reports files whose format is unclear.
    with contextlib.suppress(UserError):
        if len(folders) > 1:
            files = filter(format_of, list_folder(folders[0], "label"))
            format = sniff_format(itertools.islice(files, 10))
            return bool(format and format.folder_is_class)
    return False


def _splits_further_in(root: Path) -> dict[str, Split]:
    """Return the splits of the one subfolder that is a data set, whatever lies beside it."""
    sets = {}
    for folder in list_folder(root, "data"):
        if is_subfolder(folder) and os.access(folder, os.R_OK) and _is_data_set(folder):
            splits = _splits_in(unwrapped(folder))
            if any(split.labels for split in splits.values()):
                sets[folder.name] = splits
    if len(sets) > 1:
        raise UserError(
            f"{root.absolute()} holds several data sets: {format_names(list(sets))}. Give one of "
            "them, or list their image folders under train and val in a data.yaml beside them."
        )
    return next(iter(sets.values()), {})


def _with_classes(split: Split, declaration: Declaration) -> Split:
    """Name the YAML file in a split whose labels are too far from it to find it."""
    near = split.labels is None or declaration.path.parent in (
        split.labels,
        *split.labels.parents[:3],
    )
    return split if near else replace(split, class_list=declaration.path)


def _split_for_word(found: Candidates, word: str) -> Split | None:
    images, labels = with_word(found.images, word), with_word(found.labels, word)
    common = with_word(found.labels, None, "trainval")
    if lists := with_word(found.lists, word):
        listed = min(lists, key=lambda one: (one.path.parent.name != "Main", len(one.path.parts)))
        if common or not images or _holds_other_splits(images, listed, found):
            try:
                return listed_split(listed.path, word, found)
            except UserError:
                # The test images are often a download of their own.
                if word != "test":
                    raise
    if labels and not images:
        shared = with_word(found.images, *(["trainval"] if word != "test" else []), None)
        split = choose(shared, labels)
        if split and split.labels and split.labels.is_file():
            return split
        if any(LABEL_FOLDERS.match(part) for place in labels for part in place.path.parts[-2:]):
            # SODA-A keeps all images in one folder, and has a label folder for each split.
            named = any(one.stems & place.stems for one in shared for place in labels)
            if split and named and not split.more and not split.recursive and not common:
                return replace(split, image_list=split.labels)
            raise UserError(
                f"Found the labels {labels[0].path} but no images for them. Put the images in a "
                "folder named images, laid out like the labels."
            )
    if images and not labels and (common := with_word(found.labels, None)):
        split = choose(images, common)
        if split and split.labels:
            return _with_shared_labels(split, word, found)
    return choose(images, labels)


def _with_shared_labels(split: Split, word: str, found: Candidates) -> Split:
    """Return a split whose labels' path names no split, as one COCO file may serve them all."""
    if split.labels and split.labels.is_file() and (format := format_of(split.labels)):
        names = format.listed_images(format.load(split.labels), split.images)
        paths = [one for name in names for one in format.image_names(name) if path_parts(one)]
        own, others = (
            set().union(*(one.stems for one in found.images if (one.word == word) == is_own))
            for is_own in (True, False)
        )
        own &= set(map(listed_stem, paths))
        # The reader reports a file that is broken.
        if names and not own and word == "test":
            return replace(split, labels=None)
        if own.isdisjoint(others) or any(
            split_word("/".join(path_parts(one)[:-1])) for one in paths
        ):
            return split
    raise UserError(
        f"The labels of {split.images} are among those of other splits, in {split.labels}. Give "
        f"each split a label folder, or list its images in ImageSets/{word}.txt."
    )


def _holds_other_splits(images: list[Candidate], listed: Candidate, found: Candidates) -> bool:
    """Tell whether another split's list takes images from this one's folder."""
    names: dict[bool, set[str]] = {True: set(), False: set()}
    for one in found.lists:
        # A list that is broken is reported where it is needed.
        with contextlib.suppress(UserError):
            if one is listed or one.word not in ("trainval", listed.word):
                names[one is listed].update(map(listed_stem, listed_images(one.path)))
    return any(place.stems & (names[False] - names[True]) for place in images)

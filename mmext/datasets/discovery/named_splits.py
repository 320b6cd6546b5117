"""A split whose images the user named, as folders or in lists: finding its labels."""

import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from mmext.utils import UserError

from ..formats.registry import format_of
from ..io.folders import IMAGE_SUFFIXES, is_subfolder, list_folder
from .candidates import Candidate, Candidates, with_word
from .choosing import choose, distance
from .declared import Declaration
from .image_lists import is_image_list, listed_images, listed_stem, path_parts
from .splits import LABEL_FOLDERS, Split, join_splits, parts_of
from .written_paths import locate


def declared_split(declaration: Declaration, role: str, found: Candidates) -> Split:
    """Return the split that a YAML file declares.

    Raises:
        UserError: A folder has no images, or the validation images have no labels.
    """
    everything = {place for places in declaration.places.values() for place in places}
    parts: list[Split] = []
    for place in declaration.places[role]:
        if place.is_dir():
            own = list(_folder_parts(place, everything, role, found))
        else:
            own = parts_of(listed_split(place, role, found))
        if not own and role != "test":
            raise UserError(
                f"{declaration.path}: the {role} split {place} has no images. Add them, or correct "
                "the file."
            )
        parts += own
    split = join_splits(parts or [Split(declaration.places[role][0])])
    if role == "val" and split.labels is None:
        raise UserError(
            f"{declaration.path}: found no labels for the val split, {split.images}. Put them in "
            "a folder named labels, laid out like the images."
        )
    return split


def listed_split(image_list: Path, word: str, found: Candidates) -> Split:
    """Return the split of the images in a list: by their paths, or else by their names.

    Raises:
        UserError: The list is broken or empty, or a folder that it names is not there.
    """
    listed = listed_images(image_list)
    if not listed:
        raise UserError(f"{image_list} names no image. List one on each line, or delete it.")
    parts = _by_paths(image_list, listed, word, found) or _by_names(listed, word, found)
    if not parts:
        raise UserError(
            f"{image_list}: none of the images that it lists is in {found.root}. Add them, or "
            "correct the list."
        )
    return join_splits([replace(part, image_list=image_list) for part in parts])


def _by_paths(
    image_list: Path, listed: dict[str, int], word: str, found: Candidates
) -> list[Split]:
    lines: dict[str, int] = {}
    for name, line in listed.items():
        lines.setdefault(name.replace("\\", "/").rpartition("/")[0], line)
    homes = list(dict.fromkeys([image_list.parent, found.root]))
    places = locate(lines, homes)
    folders = {text: path for text, path in places.items() if _has_images(path)}
    if not folders or not any(map(path_parts, lines)):
        return []
    for text, line in lines.items():
        if text not in folders and path_parts(text):
            raise UserError(
                f"{image_list}, line {line}: there is no folder of images {text[:200]!r}, as "
                f"written or in {found.root}. Add it, or correct the list."
            )
    trees: dict[Path, set[Path]] = {}
    for folder in folders.values():
        tree = next((one for one in (folder, *folder.parents) if one.name == "images"), folder)
        trees.setdefault(tree if _is_inside(tree, found) else folder, set()).add(folder)
    parts = []
    for members in trees.values():
        top = Path(os.path.commonpath(list(members)))
        if len(members) > 1 and (labels := _own_labels(top, True, found)):
            parts.append(Split(top, labels, recursive=True))
        else:
            parts += [_with_labels(folder, word, found) for folder in sorted(members)]
    return parts


def _by_names(listed: dict[str, int], word: str, found: Candidates) -> list[Split]:
    names = set(map(listed_stem, listed))
    holders = [place for place in found.images if not names.isdisjoint(place.stems)]
    # DIOR keeps the images of train and val in one folder, and HRSC2016 those of all splits.
    shared = ["trainval", None] if word != "test" else [None]
    # HRSC2016 also has a Train folder, with copies of the files of both train and val.
    whole = [place for place in with_word(holders, *shared) if names <= place.stems]
    common = with_word(found.labels, None, "trainval")
    own = with_word(found.labels, word)
    if whole and common and own and with_word(holders, word):
        images, labels = whole, common
    else:
        images = with_word(holders, word, *shared) or holders
        words = {place.word for place in images}
        labels = own or common or [place for place in found.labels if place.word in words]
    fitting = [one for one in labels if any(_may_label(one, place, found) for place in images)]
    spread = not any(names <= place.stems for place in images)
    split = choose(images, fitting or labels, all_parts=spread)
    return parts_of(split) if split else []


def _folder_parts(
    folder: Path, declared: Collection[Path], role: str, found: Candidates
) -> Iterator[Split]:
    """Yield the parts for a folder and its subfolders, but for those that are declared apart."""
    if not next(os.walk(folder), ("", [], []))[1] and _has_images(folder):
        yield _with_labels(folder, role, found)
        return
    entries = list_folder(folder, "image", recursive=True)
    inner = {path.parent for path in entries if path.suffix.lower() in IMAGE_SUFFIXES}
    if inner - {folder}:
        apart = any(place != folder and place.is_relative_to(folder) for place in declared)
        if not apart and not any("images" in one.relative_to(folder).parts for one in inner):
            labels = _own_labels(folder, True, found)
            if labels or not any(_with_labels(one, role, found).labels for one in inner):
                yield Split(folder, labels, recursive=True)
                return
    if folder in inner:
        yield _with_labels(folder, role, found)
    children = {folder / one.relative_to(folder).parts[0] for one in inner - {folder}}
    for child in sorted(children.difference(declared)):
        yield from _folder_parts(child, declared, role, found)


def _with_labels(folder: Path, word: str, found: Candidates) -> Split:
    """Return a folder of images with its labels, wherever they are."""
    if labels := _own_labels(folder, False, found):
        return Split(folder, labels)
    images = next((place for place in found.images if place.path == folder), None)
    if images is None:
        return Split(folder)
    words = [word, images.word, None, "trainval"]
    fitting = [place for place in found.labels if _may_label(place, images, found)]
    return choose([images], with_word(fitting, *words)) or Split(folder)


def _may_label(labels: Candidate, images: Candidate, found: Candidates) -> bool:
    """Tell whether labels fit these images, and no others of the same names better."""
    if not labels.stems:
        return True
    shared, gap = labels.stems & images.stems, distance(labels.path, images.path)
    rivals = (place for place in found.images if distance(labels.path, place.path) < gap)
    return bool(shared) and all(shared.isdisjoint(place.stems) for place in rivals)


def _own_labels(folder: Path, recursive: bool, found: Candidates) -> Path | None:
    """Return where Ultralytics looks: in ``labels`` for the last ``images``, or in the folder."""
    parts = folder.parts
    last = max((n for n, part in enumerate(parts) if part == "images"), default=None)
    if last is not None:
        beside = (path.name for path in list_folder(Path(*parts[:last]), "data"))
        for name in sorted(filter(LABEL_FOLDERS.fullmatch, beside), key="labels".__ne__):
            mirror = Path(*parts[:last], name, *parts[last + 1 :])
            if any(place.path == mirror for place in found.labels):
                return mirror
            if is_subfolder(mirror) and any(_label_files(mirror, recursive)):
                return mirror
    # Where the folder was searched, other labels may be a better choice than those beside it.
    if recursive or all(place.path != folder for place in found.images):
        return folder if any(_label_files(folder, recursive)) else None
    return None


def _label_files(folder: Path, recursive: bool) -> Iterator[Path]:
    for path in list_folder(folder, "label", recursive):
        format = None if path.suffix.lower() in IMAGE_SUFFIXES else format_of(path)
        if format and format.per_image and not is_image_list(path):
            yield path


def _has_images(folder: Path) -> bool:
    names = os.listdir(folder) if is_subfolder(folder) and os.access(folder, os.R_OK) else []
    return any(os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES for name in names)


def _is_inside(folder: Path, found: Candidates) -> bool:
    """Tell a data set's own ``images`` from a folder of that name that holds the data set."""
    return not found.root.is_relative_to(folder)

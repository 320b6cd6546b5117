"""Choosing a split's image folders, and the labels of each, from the candidates."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from mmext.utils import UserError

from .candidates import Candidate
from .splits import IMAGE_FOLDERS, LABEL_FOLDERS, Split, join_splits, split_word

# How well labels fit a folder of images.
_NONE, _BY_NAME, _ONE_FILE, _SHARED_FILES = range(4)
_USUAL = 3
# What else people call a split. A folder of such a name is never joined to others.
_OTHER_SPLIT = re.compile(r"(?<![a-z])(?:eval|dev\b|h[eo]ld.?out|fold.?\d)|训练|验证|测试", re.I)


class _Option(NamedTuple):
    score: tuple[int, ...]
    images: Candidate
    labels: Candidate | None


def choose(
    images: list[Candidate], labels: list[Candidate], all_parts: bool = False
) -> Split | None:
    """Choose an image folder and its labels, by the files they share, then the usual names.

    Folders that are equally good parts of one split are joined. With ``all_parts``, all the
    folders are known to be such parts.

    Raises:
        UserError: Two folders could equally be the split's.
    """
    options = _options(images, labels)
    if not options:
        return None
    top = max(option.score for option in options)
    tied = [option for option in options if option.score == top]
    best = tied[0]
    if top[0] == _ONE_FILE and len({one.labels for one in tied}) == 1:
        # The file names its images, so it finds them in any subfolder.
        near = [one for one in images if one.group and one.group == best.images.group]
        if len(tied) > 1 or (len(near) > 1 and not _is_main(best)):
            folder = _common(place.path for place in (images if len(tied) > 1 else near))
            return Split(folder, _path(best.labels), recursive=True)
    family = set(images if all_parts else _family(images, tied))
    members = _closest([one for one in options if one.images in family and one.score[0] == top[0]])
    if len(members) > 1 and _belong_together(members, tied):
        return _joined(members)
    if len(tied) > 1:
        first, second = next(
            pair for pair in zip(best[1:], tied[1][1:], strict=True) if pair[0] is not pair[1]
        )
        raise UserError(
            f"Cannot tell whether to use {_path(first)} or {_path(second)}. Move one away, give a "
            "folder further in, list the image folders under train and val in a data.yaml, or name "
            "them in a config with ann_file and data_prefix."
        )
    return Split(best.images.path, _path(best.labels))


def distance(first: Path, second: Path) -> int:
    """Count the names in which two paths differ: images/a is nearer labels/a than labels/b."""
    return len(set(first.parts) ^ set(second.parts))


def _options(images: list[Candidate], labels: list[Candidate]) -> list[_Option]:
    ranks = [
        _name_score(label.path, LABEL_FOLDERS)
        if label.stems
        else 1 + label.path.name.startswith("instances")
        for label in labels
    ]
    options = []
    for image in images:
        image_rank = _name_score(image.path, IMAGE_FOLDERS)
        options.append(_Option((_NONE, 0, image_rank), image, None))
        for label, rank in zip(labels, ranks, strict=True):
            shared = not image.stems.isdisjoint(label.stems)
            if shared or rank:
                fit = _SHARED_FILES if shared else _BY_NAME if label.stems else _ONE_FILE
                beside = image.path == (label.path if label.stems else label.path.parent)
                options.append(_Option((fit, rank, image_rank, beside), image, label))
    return options


def _name_score(path: Path, usual: re.Pattern[str]) -> int:
    """Score a folder's name: ``images`` or ``images/train``, then ``images_2``, then others."""
    plain_split = re.fullmatch(r"[a-z]+\d*", path.name, re.I) and split_word(path.name)
    name = path.parent.name if plain_split else path.name
    if usual.fullmatch(name):
        return _USUAL
    return 2 if usual.match(name) else int(bool(usual.match(path.parent.name)))


def _is_main(option: _Option) -> bool:
    """Tell a split's own folder of images from a subfolder of it."""
    place = option.images
    return (
        option.score[2] == _USUAL or place.path == place.group or bool(split_word(place.path.name))
    )


def _family(images: list[Candidate], tied: list[_Option]) -> list[Candidate]:
    """Return the folders that may be parts of one split with the best."""
    best = tied[0].images
    outer = best.path if _is_main(tied[0]) and len(tied) == 1 else best.group
    # Without label files to vouch for them, other pictures are not taken in.
    if not best.group or not outer or (len(tied) == 1 and tied[0].score[0] != _SHARED_FILES):
        return []
    return [
        place
        for place in images
        if place.path.is_relative_to(outer)
        and not _OTHER_SPLIT.search(str(place.path.relative_to(outer)))
    ]


def _closest(options: list[_Option]) -> list[_Option]:
    """Keep each image folder's nearest labels, unless they are nearer to images of those names."""

    def gap(option: _Option) -> int:
        return distance(option.images.path, option.labels.path) if option.labels else 0

    by_images: dict[Candidate, list[_Option]] = {}
    for option in options:
        by_images.setdefault(option.images, []).append(option)
    kept = []
    for own in by_images.values():
        ranks = [(option.score[1], -gap(option)) for option in own]
        best = max(ranks)
        kept += [option for option, rank in zip(own, ranks, strict=True) if rank == best]
    return [
        one
        for one in kept
        if not any(
            other.labels is one.labels
            and gap(other) < gap(one)
            and not other.images.stems.isdisjoint(one.images.stems)
            for other in kept
        )
    ]


def _belong_together(members: list[_Option], tied: list[_Option]) -> bool:
    """Tell parts from alternatives, such as two versions of the labels or a backup."""
    folders = Counter(member.images for member in members)
    if max(folders.values()) > 1 or members[0].score[0] == _BY_NAME:
        return False
    if any(one.images not in folders and not _lies_among(one, members) for one in tied):
        return False
    claims = Counter((one.labels, stem) for one in members for stem in one.images.stems)
    main = [one.images for one in members if one.score[2] == _USUAL]
    copies = len({len(place.path.parts) for place in main}) > 1 and sum(
        len(place.stems) for place in main
    ) > len(set().union(*(place.stems for place in main)))
    return max(claims.values()) == 1 and not copies


def _lies_among(option: _Option, members: list[_Option]) -> bool:
    """Tell whether a folder is a sibling of the members whose images merely repeat their names."""
    path = option.images.path
    is_sibling = any(path.parent == member.images.path.parent for member in members)
    return is_sibling and option.images.group is not None and not _OTHER_SPLIT.search(path.name)


def _joined(members: list[_Option]) -> Split:
    """Return one tree of subfolders if the labels' tree mirrors it, and else a part for each."""
    parts = [Split(member.images.path, _path(member.labels)) for member in members]
    if members[0].score[0] != _SHARED_FILES:
        return join_splits(parts)
    top = _common(part.images for part in parts)
    label_top = _common(part.labels for part in parts if part.labels)
    mirrored = all(part.labels == label_top / part.images.relative_to(top) for part in parts)
    word = members[0].images.word
    # Another split may lie in a subfolder, which only the parts leave out.
    alone = not any(
        _OTHER_SPLIT.search(name) or split_word(name) not in (None, word)
        for _, names, _ in os.walk(top)
        for name in names
    )
    if mirrored and alone and members[0].images.group:
        return Split(top, label_top, recursive=True)
    return join_splits(parts)


def _common(paths: Iterable[Path]) -> Path:
    return Path(os.path.commonpath(list(paths)))


def _path(place: Candidate | None) -> Path | None:
    return place.path if place else None

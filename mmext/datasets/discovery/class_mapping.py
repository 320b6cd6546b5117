"""A split's classes, given or found, and the mapping from each format's tags to their ids."""

import contextlib
import difflib
import functools
import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from mmext.utils import UserError

from ..formats.base import BadObject, Tag, check_name
from ..formats.label_format import LabelFormat
from ..formats.yolo import MAX_CLASSES
from ..labels import ClassIndex, class_key
from ..messages import quote
from ..problems import Problem
from .class_lists import ClassList, find_class_list, key_point_numbers
from .pairing import Pairing
from .splits import Split


class ClassMapping:
    """The classes of a split that has been read.

    Attributes:
        classes: The names, which are the same for every split of a data set.
        unshared: They come from this split's objects alone, and another's ids may differ.

    Raises:
        UserError: The data set's list of classes is broken.
    """

    def __init__(self, pairing: Pairing, named: ClassIndex | None) -> None:
        self._pairing = pairing
        self._listed: ClassList | None = None
        self._are_named = named is not None
        self._refused: dict[Tag, str] = {}
        self.unshared = False
        labels, self._format = pairing.split.labels, pairing.format or LabelFormat()
        numbered = self._format.numbered_classes
        if labels and not self._format.lists_classes and (numbered or not named):
            # Indices mean the same in every split, and a tool may leave its list in just one.
            others = pairing.siblings if numbered else []
            splits = [
                pairing.split,
                *(Split(folder, folder) for folder in others if folder.is_dir()),
            ]
            self._listed = next(filter(None, map(find_class_list, splits)), None)
        if numbered and self._listed:
            _refuse_poses(pairing, self._listed.path)
        found = _distinct(self._find()) if labels and not named else []
        found = [name for name in found if name not in self._format.reserved_names]
        if len(found) > MAX_CLASSES:
            raise UserError(
                f"{labels}: more than the limit of {MAX_CLASSES:,} classes. Check the format."
            )
        self._index = named or (ClassIndex(found) if found else None)
        self.classes = self._index.classes if self._index else ()
        listed = self._listed.names.values() if self._listed else []
        if named and self._listed and all(named.find(name) is None for name in listed):
            self._warn(
                f"{self._listed.path} has none of the config's classes, so class index 0 is "
                f"{self.classes[0]!r}, and so on. Use the same names in both."
            )
            self._listed = None
        self._by_number = self._listed.names if self._listed else dict(enumerate(self.classes))
        self._lookup = functools.cache(self._resolve)

    def find_class(self, tag: Tag) -> tuple[int, int]:
        """Return a tag's class id and the difficulty that it includes, or raise ``BadObject``."""
        result = self._lookup(tag)
        if isinstance(result, str):
            raise BadObject(result)
        return result

    def _resolve(self, tag: Tag) -> tuple[int, int] | str:
        if tag in self._refused:
            return self._refused[tag]
        if self._index is None:
            return f"expected a class name, got {quote(' '.join(tag))}. Correct the object"
        try:
            if self._format.numbered_classes:
                tag = (self._numbered(int(tag[0])),)
            return self._format.find_class(tag, self._index)
        except BadObject as error:
            if self._listed and not self._are_named and not self._format.numbered_classes:
                return f"{error}. These classes are from {self._listed.path}"
            return str(error)

    def _numbered(self, number: int) -> str:
        names = self._by_number
        if number not in names:
            raise BadObject(
                f"class index {number} is not among the {len(names)} classes of "
                f"{self._listed.path if self._listed else 'the config'}, which count from 0. "
                "Correct the index, or add the class"
            )
        return names[number]

    def _warn(self, message: str) -> None:
        self._pairing.problems.append(Problem("warning", message, "classes"))

    def _find(self) -> list[str]:
        pairing, split = self._pairing, self._pairing.split
        if self._listed:
            names = list(self._listed.names.values())
            if len(_distinct(names)) < len(names):
                self._warn(
                    f"{self._listed.path}: some names differ only in letter case, '-', '_' or "
                    "spaces, and count as one class. Rename them to keep them apart."
                )
            return names
        if declared := self._format.class_names(lambda: pairing.all_files):
            return list(declared)
        tags = Counter(one.tag for file in pairing.all_files for one in file.all_objects())
        if self._format.numbered_classes:
            self._warn(
                f"{split.labels}: no data.yaml or classes.txt names the classes, so they are "
                "called 0, 1 and so on. Add one, or name them in metainfo=dict(classes=...)."
            )
            return [str(n) for n in range(max((int(tag[0]) for tag in tags), default=-1) + 1)]
        self.unshared = not (pairing.siblings or split.subset or split.image_list)
        return self._from_objects(tags)

    def _from_objects(self, tags: Counter[Tag]) -> list[str]:
        """Return the sorted names, each in its commonest spelling."""
        spellings: dict[str, Counter[str]] = defaultdict(Counter)
        ordinary = set()
        for tag, count in tags.items():
            try:
                name, difficult = self._format.guess_name(tag)
                check_name(name)
            except BadObject as error:
                self._refused[tag] = str(error)
                continue
            spellings[class_key(name)][name] += count
            if not difficult:
                ordinary.add(class_key(name))
        names = {
            key: min(seen, key=lambda name: (-seen[name], name)) for key, seen in spellings.items()
        }
        where = self._pairing.split.labels
        for key in sorted(names.keys() - ordinary):
            self._warn(
                f"{where}: every {quote(names[key])} is followed by 1 or 2, which is read as its "
                "difficulty. If the number is part of the name, name the classes in a classes.txt."
            )
        for rare, common in _likely_typos({key: seen.total() for key, seen in spellings.items()}):
            self._warn(
                f"{where}: {spellings[rare].total()} object(s) of the data set have the class "
                f"{quote(names[rare])}. If that is a slip for {quote(names[common])}, correct them."
            )
        return [names[key] for key in sorted(names)]


def merge_class_lists(splits: Iterable[Split]) -> list[str] | None:
    """Return the names in all the splits' lists of classes, if each has one and they differ."""
    # The reader reports a broken list.
    with contextlib.suppress(UserError):
        found = [find_class_list(one) for one in splits if one.labels and one.labels.is_dir()]
        lists = [tuple(one.names.values()) for one in found if one]
        if len(lists) == len(found) and len(set(lists)) > 1:
            return _distinct(name for names in lists for name in names)
    return None


def _refuse_poses(pairing: Pairing, class_list: Path) -> None:
    """Key points without visibilities look like polygons, and only ``data.yaml`` tells."""
    if count := key_point_numbers(class_list):
        objects = (one for _, file in pairing.pairs if file for one in file.objects)
        if {len(one.corners) for one in objects} == {4 + count}:
            raise UserError(
                f"{class_list}: by its kpt_shape, the labels are boxes with key points, for poses. "
                "Export them as YOLO OBB, or delete that line if they are outlines."
            )


def _distinct(names: Iterable[str]) -> list[str]:
    first: dict[str, str] = {}
    for name in names:
        first.setdefault(class_key(name), name)
    return list(first.values())


def _letters(name: str) -> str:
    return name.strip(string.punctuation).replace(" ", "")


def _likely_typos(counts: dict[str, int]) -> Iterable[tuple[str, str]]:
    """Yield each name that looks like a typo, with the commoner name that was probably meant.

    The two differ only in punctuation, or else they are similar, differ in more than digits, and
    the second is at least ten times as common.
    """
    common = sorted(counts, key=lambda name: (-counts[name], name))[:100]
    by_letters = {_letters(name): name for name in reversed(common)}
    for name in sorted(counts)[:1000]:
        if (twin := by_letters.get(_letters(name), name)) != name:
            yield name, twin
            continue
        others = [
            other
            for other in common
            if counts[other] >= 10 * counts[name]
            and re.sub(r"\d", "", other) != re.sub(r"\d", "", name)
        ]
        for near in difflib.get_close_matches(name, others, n=1, cutoff=0.8):
            yield name, near

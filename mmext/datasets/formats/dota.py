"""DOTA: a line of ``x1 y1 ... x4 y4 class [difficulty]`` per object."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from mmext.registry import LABEL_FORMATS
from mmext.utils import atomic_write
from mmext.utils.text import format_names

from ..labels import ClassIndex, Labels, class_key
from ..messages import quote
from ..problems import SLIVERS, Problem, raise_errors
from ..tiling import CUT_DIFFICULTY, MIN_TILE_SIZE, TILE_SUFFIX
from . import icdar
from .base import NUMBER, BadObject, LabelFile, RawObject, Tag
from .class_place import class_places
from .label_format import ImageObjects, LabelFormat
from .sample import FileSample
from .text_rows import corner_fields, read_rows, unquote

_LAYOUT = "x1 y1 x2 y2 x3 y3 x4 y4 class [difficulty]"
_TILE = re.compile(f"{TILE_SUFFIX}$")
_DIFFICULTY = re.compile(r"(\d{1,3})(?:\.0*)?")


@LABEL_FORMATS.register_module("dota")
class Dota(LabelFormat):
    """An object's tag is all the fields after its corners."""

    suffixes = (".txt",)
    fallback = True
    label_folder = "labelTxt"
    keeps = ("difficulty",)

    def recognise(self, sample: FileSample) -> int:
        return sum("last" in class_places(fields) for fields in sample.rows)

    def read(self, file: LabelFile) -> None:
        read_rows(file, _parse)

    def check_split(self, files: Sequence[LabelFile]) -> None:
        filled = [file for file in files if file.objects]
        _warn_of_slivers(filled)
        _warn_of_words(filled)

    def guess_name(self, tag: Tag) -> tuple[str, bool]:
        return _guess_name(tag)

    def find_class(self, tag: Tag, index: ClassIndex) -> tuple[int, int]:
        return _find_class(tag, index)

    def encode(self, images: Sequence[ImageObjects], classes: Sequence[str], path: Path) -> str:
        (image,) = images
        names = [classes[class_id] for class_id in image.class_ids]
        return _lines(image.corners, names, map(int, image.difficulty), classes)


def _parse(fields: list[str], line: str, number: int) -> RawObject:
    if len(fields) < 9:
        raise BadObject(
            f"expected '{_LAYOUT}', got {len(fields)} field(s): {quote(line)}. "
            "Complete the line, or begin it with '# ' if it is not an object"
        )
    return RawObject(corner_fields(fields[:8], _LAYOUT), tuple(fields[8:]), number)


def _warn_of_slivers(files: list[LabelFile]) -> None:
    """The devkit's tiles keep every part of an object, where MMRotate's and ours keep the large."""
    slivers = [
        (file, one.line)
        for file in files
        if (tile := _TILE.search(file.path.stem)) and float(tile[1]) < MIN_TILE_SIZE
        for one in file.objects
        if one.tag[1:][-1:] == (str(CUT_DIFFICULTY),)
    ]
    if slivers:
        file, line = slivers[0]
        message = (
            f"{file.path}, line {line}: {len(slivers)} object(s) have the difficulty 2, starting "
            "with this one. On tiles of the DOTA devkit that marks a sliver: 70% or less of an "
            "object, down to a pixel. Training uses them unless its data set has diff_thr=1."
        )
        file.problems.append(Problem("warning", message, SLIVERS))


def _warn_of_words(files: list[LabelFile]) -> None:
    """ICDAR's lines are DOTA's with commas, but for what the last field means."""
    if not files or not icdar.CORNERS.match(FileSample(files[0].path).start):
        return
    tags = [one.tag for file in files for one in file.objects]
    words = {tag for tag in tags if len(tag) == 1 or not _DIFFICULTY.fullmatch(tag[-1])}
    if ("###",) in words or len(words) > max(5, len(tags) / 4):
        files[0].report(
            files[0].objects[0].line,
            f"{len(tags)} object(s) have {len(words)} different classes. If those are ICDAR's "
            "transcriptions, give format='icdar' to read them as one class",
            "warning",
        )


def _guess_name(fields: Tag) -> tuple[str, bool]:
    """Return the name in a tag where no classes are known, and whether it is marked difficult.

    DOTA's difficulties are 0, 1 and 2, so a greater whole number belongs to the name.

    Raises:
        BadObject: The fields are more than a name and a difficulty.
    """
    whole = _DIFFICULTY.fullmatch(fields[-1])
    in_name = fields[-1].isdecimal() and not (whole and int(whole[1]) <= 2)
    is_number = NUMBER.fullmatch(fields[-1]) or fields[-1].lower() == "nan"
    has_difficulty = len(fields) > 1 and is_number and not in_name
    name = " ".join(unquote(" ".join(fields[:-1] if has_difficulty else fields)).split())
    if not name:
        raise BadObject("the class is empty. Give the object its class")
    if sum(bool(NUMBER.fullmatch(field)) for field in fields) > 3 or (
        {"0", "1", "2"} & set(fields[1:-1]) and not (has_difficulty and whole)
    ):
        raise BadObject(
            f"expected a class name and perhaps a difficulty, got {quote(' '.join(fields))}. "
            f"Write the line as '{_LAYOUT}'; if all that is a name, list the classes in a "
            "classes.txt"
        )
    return name, bool(has_difficulty and whole and int(whole[1]))


def _find_class(fields: Tag, index: ClassIndex) -> tuple[int, int]:
    """Return the class and the difficulty that the fields after the corners give."""
    # A name may hold spaces and end in a number ('boeing 737'), so both readings are tried.
    whole, head = unquote(" ".join(fields)), unquote(" ".join(fields[:-1]))
    whole_id, head_id = index.find(whole), index.find(head)
    difficulty = _DIFFICULTY.fullmatch(fields[-1]) if head else None
    if difficulty and head_id is not None:
        if whole_id is not None:
            raise BadObject(
                f"{quote(whole)} is either that class, or {quote(head)} with the difficulty "
                f"{fields[-1]}. Rename one of the two classes"
            )
        return head_id, int(difficulty[1])
    if whole_id is not None:
        return whole_id, 0
    if head_id is not None and (NUMBER.fullmatch(fields[-1]) or fields[-1].lower() == "nan"):
        raise BadObject(
            f"the difficulty is {quote(fields[-1])}. Write a whole number (0 for an ordinary "
            "object, 1 for a difficult one), or leave it out"
        )
    if NUMBER.fullmatch(fields[0]) and index.find(fields[0]) is None:
        raise BadObject(
            f"expected a class name after eight coordinates, got {quote(whole)}. Write the line "
            f"as '{_LAYOUT}', with one of: {format_names(index.classes, 100)}"
        )
    raise BadObject(index.explain_unknown(head if difficulty else whole))


def read_dota_labels(path: str | os.PathLike[str], classes: Sequence[str] | ClassIndex) -> Labels:
    """Read one image's DOTA label file.

    Headers above the first object, blank lines and ``# comments`` are skipped. Spaces, tabs,
    commas or semicolons separate the fields. A missing difficulty is 0.

    Args:
        path: A text file with a line of ``x1 y1 ... x4 y4 class [difficulty]`` per object.
        classes: The class names. Letter case, ``-``, ``_`` and spaces do not count in them.

    Returns:
        The N objects, with ``corners`` as ``[N, 4, 2]``. An empty file has none.

    Raises:
        UserError: Any other line is not exactly one object of one of ``classes``, or the file
            cannot be read, is not Unicode text, or is past a limit.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("P1.txt").write_text("10 20 50 20 50 30 10 30 ship 0")
        >>> labels = read_dota_labels("P1.txt", ("car", "ship"))
        >>> labels.corners.shape, labels.class_ids.tolist()
        ((1, 4, 2), [1])
    """
    index = classes if isinstance(classes, ClassIndex) else ClassIndex(classes)
    file = Dota().load(Path(path))
    labels = file.labels(lambda tag: _find_class(tag, index))
    raise_errors(file.problems)
    return labels


def write_dota_labels(
    path: str | os.PathLike[str],
    corners: np.ndarray,
    names: Iterable[str],
    difficulty: Iterable[int],
    classes: Iterable[str] = (),
) -> None:
    """Write a line for each of ``[N, 4, 2]`` corners, with its class name and its difficulty.

    Other tools split a line at spaces, so those in a name become ``-``, which mmext reads alike.
    Where a name and its difficulty would spell another of ``classes``, as ``car 2`` spells
    ``car_2``, the difficulty gets a leading zero.
    """
    with atomic_write(path) as partial:
        partial.write_bytes(_lines(corners, names, difficulty, classes).encode())


def _as_field(name: str) -> str:
    field = "-".join(name.split())
    # The reader takes quotes off twice: from each field, and from the name that they make.
    return f'""{field}""' if unquote(field) != field else field


def _lines(
    corners: np.ndarray, names: Iterable[str], difficulty: Iterable[int], classes: Iterable[str]
) -> str:
    taken = set(map(class_key, classes))
    lines = []
    for numbers, name, level in zip(
        corners.reshape(-1, 8).tolist(), names, difficulty, strict=True
    ):
        mark = f"0{level}" if class_key(f"{name} {level}") in taken else str(level)
        lines.append(" ".join([*(f"{x:.2f}" for x in numbers), _as_field(name), mark]))
    return "".join(f"{line}\n" for line in lines)

"""DOTA: a line of ``x1 y1 ... x4 y4 class [difficulty]`` per object."""

import re
from pathlib import Path

from ..folders import some
from ..labels import ClassIndex, quote
from .objects import NUMBER, BadObject, LabelFile, RawObject, Tag
from .rows import corner_fields, read_rows, unquote

_LAYOUT = "x1 y1 x2 y2 x3 y3 x4 y4 class [difficulty]"
_DIFFICULTY = re.compile(r"(\d{1,3})(?:\.0*)?")


def read(path: Path) -> LabelFile:
    """Read one image's file. An object's tag is all the fields after its corners."""
    return read_rows(path, _parse)


def _parse(fields: list[str], line: str, number: int) -> RawObject:
    if len(fields) < 9:
        raise BadObject(
            f"expected '{_LAYOUT}', got {len(fields)} field(s): {quote(line)}. "
            "Complete the line, or begin it with '# ' if it is not an object"
        )
    return RawObject(corner_fields(fields[:8], _LAYOUT), tuple(fields[8:]), number)


def guess_name(fields: Tag) -> tuple[str, bool]:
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


def find_class(fields: Tag, index: ClassIndex) -> tuple[int, int]:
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
            f"as '{_LAYOUT}', with one of: {some(index.classes, 100)}"
        )
    raise BadObject(index.explain_unknown(head if difficulty else whole))

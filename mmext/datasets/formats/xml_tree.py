"""XML as a tree that knows its lines, with limits, and with no entity ever expanded."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat

from mmext.utils import UserError

from ..labels import as_typed, read_text
from .objects import MAX_DEPTH, BadObject, box_corners, coordinate, too_deep

MAX_ELEMENTS = 1_000_000

# The text is decoded already, and a blank line above the declaration is then no error.
_DECLARATION = re.compile(r"\s*<\?xml\s[^>]{0,200}>")


@dataclass(slots=True)
class Element:
    """An element, whose tag is in lower case and has no namespace."""

    tag: str
    line: int
    children: list["Element"] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)

    def walk(self) -> Iterator["Element"]:
        """Yield all the elements below this one, in the file's order."""
        for child in self.children:
            yield child
            yield from child.walk()

    def find(self, tag: str) -> "Element | None":
        """Return the one child with this tag, or None."""
        found = [child for child in self.children if child.tag == tag]
        if len(found) > 1:
            raise BadObject(f"<{self.tag}> has {len(found)} of <{tag}>. Keep one")
        return found[0] if found else None

    def text(self, tag: str) -> str:
        """Return a child's text with single spaces, or ``''`` if there is no such child."""
        child = self.find(tag)
        return " ".join(as_typed("".join(child.pieces)).split()) if child else ""

    def numbers(self, *tags: str) -> list[float]:
        """Return the number in each of these children."""
        for tag in tags:
            if self.find(tag) is None:
                raise BadObject(f"<{self.tag}> has no <{tag}>. Add it, or delete the object")
        return [coordinate(self.text(tag), f"<{tag}>") for tag in tags]

    def turned_box(self, *tags: str) -> list[float]:
        """Return the corners from the children that hold a centre, a size and radians."""
        x, y, width, height, angle = self.numbers(*tags)
        if abs(angle) > 2 * math.pi + 0.01:
            raise BadObject(
                f"<{tags[-1]}> is {angle:g}, more than a full turn in radians. If the angles are "
                "in degrees, multiply them all by pi / 180"
            )
        return box_corners(x, y, width, height, angle)


def read_xml(path: Path) -> Element | None:
    """Return a file's root element, or None if the file is blank.

    Raises:
        UserError: The file is not well-formed, declares or uses entities, or is past a limit.
    """
    text = read_text(path)
    if not text.strip():
        return None
    if declaration := _DECLARATION.match(text):
        text = "\n" * declaration[0].count("\n") + text[declaration.end() :]
    parser = expat.ParserCreate()
    stack = [Element("", 0)]
    count = 0

    def start(tag: str, _attributes: object) -> None:
        nonlocal count
        count += 1
        if len(stack) > MAX_DEPTH:
            raise too_deep(path, parser.CurrentLineNumber)
        if count > MAX_ELEMENTS:
            raise UserError(
                f"{path}: more than the limit of {MAX_ELEMENTS:,} XML elements. Check that it is "
                "a label file; if so, cut the image into tiles."
            )
        element = Element(tag.rpartition(":")[2].lower(), parser.CurrentLineNumber)
        stack[-1].children.append(element)
        stack.append(element)

    def refuse_entities(*_: object) -> None:
        raise UserError(
            f"{path}, line {parser.CurrentLineNumber}: XML entities and other declarations are "
            "never expanded. Remove the <!DOCTYPE ...>, and write the text itself."
        )

    def doctype(_name: object, _system: object, _public: object, declares: int) -> None:
        if declares:
            refuse_entities()

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: stack.pop()
    parser.CharacterDataHandler = lambda piece: stack[-1].pieces.append(piece)
    parser.StartDoctypeDeclHandler = doctype
    parser.SkippedEntityHandler = refuse_entities
    parser.buffer_text = True
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        raise UserError(
            f"{path}, line {error.lineno}: broken XML ({expat.ErrorString(error.code)}, at column "
            f"{error.offset + 1}). Correct it, or save it again from the labelling tool."
        ) from None
    return stack[0].children[0]


def read_objects(
    path: Path, root_tag: str, object_tag: str, box_tags: set[str]
) -> tuple[Element, list[Element]]:
    """Return the root of a label file and its objects, wherever in the tree they are.

    Raises:
        UserError: As :func:`read_xml`, or the root has another tag, or a box is in no object.
    """
    root = read_xml(path) or Element(root_tag.lower(), 1)
    if root.tag != root_tag.lower():
        raise UserError(
            f"{path}, line {root.line}: expected <{root_tag}>, got <{root.tag[:80]}>. Keep only "
            "label files of one format in the folder."
        )
    objects = [element for element in root.walk() if element.tag == object_tag.lower()]
    inside = {id(element) for one in objects for element in one.walk()}
    for element in root.walk():
        if element.tag in box_tags and id(element) not in inside:
            raise UserError(
                f"{path}, line {element.line}: <{element.tag}> is not inside an <{object_tag}>. "
                "Correct the tag round it."
            )
    return root, objects

"""XML as a tree that knows its lines, with limits, and with no entity ever expanded."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat

from mmext.utils import UserError

from ..io.text import normalize_unicode, read_text
from .base import MAX_DEPTH, BadObject, box_corners, coordinate, too_deep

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
        waiting = self.children[::-1]
        while waiting:
            yield (element := waiting.pop())
            waiting += element.children[::-1]

    def find(self, tag: str) -> "Element | None":
        """Return the one child with this tag, or None."""
        found = [child for child in self.children if child.tag == tag]
        if len(found) > 1:
            raise BadObject(f"<{self.tag}> has {len(found)} of <{tag}>. Keep one")
        return found[0] if found else None

    def text(self, tag: str) -> str:
        """Return a child's text with single spaces, or ``''`` if there is no such child."""
        child = self.find(tag)
        return child.content() if child else ""

    def content(self) -> str:
        """Return this element's own text, with single spaces."""
        return " ".join(normalize_unicode("".join(self.pieces)).split())

    def numbers(self, *tags: str) -> list[float]:
        """Return the number in each of these children."""
        values = []
        for tag in tags:
            if (child := self.find(tag)) is None:
                raise BadObject(f"<{self.tag}> has no <{tag}>. Add it, or delete the object")
            values.append(coordinate(child.content(), f"<{tag}>"))
        return values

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
    if text.count("<") - text.count("</") > MAX_ELEMENTS:
        raise UserError(
            f"{path}: more than the limit of {MAX_ELEMENTS:,} XML elements. Check that it is a "
            "label file; if so, cut the image into tiles."
        )
    parser = expat.ParserCreate()
    stack = [Element("", 0)]

    def start(tag: str, _attributes: object) -> None:
        if len(stack) > MAX_DEPTH:
            raise too_deep(path, parser.CurrentLineNumber)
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
    objects: list[Element] = []
    wanted = object_tag.lower()

    def collect(parent: Element, inside: bool) -> None:
        for element in parent.children:
            if element.tag == wanted:
                objects.append(element)
            elif element.tag in box_tags and not inside:
                raise UserError(
                    f"{path}, line {element.line}: <{element.tag}> is not inside an "
                    f"<{object_tag}>. Correct the tag round it."
                )
            if element.children:
                collect(element, inside or element.tag == wanted)

    collect(root, False)
    return root, objects

"""Parsing an XML label file with lxml, and reading names and numbers from its elements."""

import codecs
import math
import re
from pathlib import Path

from lxml import etree
from lxml.etree import _Element as Element

from mmext.utils import UserError

from ..io.text import normalize_unicode, read_bytes
from .base import BadObject, box_corners, parse_coordinate, polygon

MAX_TAGS = 2_000_000


def read_xml(path: Path, limit: int | None = None) -> Element | None:
    """Return the root element, with all tags in lower case and without namespaces; None if blank.

    ``limit`` is the most bytes in a file for many images, and replaces the limits for one image's.

    Raises:
        UserError: The file is not well-formed, declares or uses entities, or is past a limit.
    """
    data = read_bytes(path, limit)
    if not data.removeprefix(codecs.BOM_UTF8).strip():
        return None
    if not limit and data.count(b"<") > MAX_TAGS:
        raise UserError(
            f"{path}: more than the limit of {MAX_TAGS:,} XML tags. Check that it is a label "
            "file; if so, cut the image into tiles."
        )
    # XML forbids blank lines above the declaration. Moving them below it keeps the line numbers.
    data = re.sub(rb"\A(\s+)(<\?xml[^>]*>)", rb"\2\1", data)
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(data, parser)
    except etree.XMLSyntaxError as error:
        raise UserError(
            f"{path}, line {error.lineno}: broken XML ({' '.join(error.msg.split())}). Correct "
            "it, or save it again from the labelling tool, as UTF-8."
        ) from None
    dtd = root.getroottree().docinfo.internalDTD
    if (dtd is not None and dtd.entities()) or list(root.iter(etree.Entity)):
        raise UserError(
            f"{path}: XML entities are never expanded. Remove the <!DOCTYPE ...>, and write the "
            "text itself."
        )
    for element in root.iter():
        tag = element.tag
        if "}" in tag or not tag.islower():
            element.tag = tag.rpartition("}")[2].lower()
    return root


def read_objects(
    path: Path, root_tag: str, object_tag: str, *box_tags: str
) -> tuple[Element, list[Element]]:
    """Return the root of a label file and its objects, wherever in the tree they are.

    Raises:
        UserError: As :func:`read_xml`, or the root has another tag, or a box is in no object.
    """
    root = read_xml(path)
    if root is None:
        return etree.Element("blank"), []
    if root.tag != root_tag.lower():
        raise UserError(
            f"{path}, line {root.sourceline}: expected <{root_tag}>, got <{root.tag[:80]}>. Keep "
            "only label files of one format in the folder."
        )
    for box in root.iter(*box_tags):
        if not list(box.iterancestors(object_tag.lower())):
            raise UserError(
                f"{path}, line {box.sourceline}: <{box.tag}> is not inside an <{object_tag}>. "
                "Correct the tag round it."
            )
    return root, list(root.iter(object_tag.lower()))


def only_child(parent: Element, tag: str) -> Element | None:
    """Return the child with this tag, or None. Several raise :class:`BadObject`."""
    found = list(parent.iterchildren(tag))
    if len(found) > 1:
        raise BadObject(f"<{parent.tag}> has {len(found)} of <{tag}>. Keep one")
    return found[0] if found else None


def child_text(parent: Element, tag: str) -> str:
    """Return a child's text with single spaces, or ``''`` if there is no such child."""
    child = only_child(parent, tag)
    return "" if child is None else _text(child)


def child_numbers(parent: Element, *tags: str) -> list[float]:
    """Return the number in each of these children."""
    values = []
    for tag in tags:
        if (child := only_child(parent, tag)) is None:
            raise BadObject(f"<{parent.tag}> has no <{tag}>. Add it, or delete the object")
        values.append(parse_coordinate(_text(child), f"<{tag}>"))
    return values


def parse_points(texts: list[str], name: str) -> list[float]:
    """Return the coordinates of a polygon from an ``x,y`` for each point."""
    points = [normalize_unicode(text).split(",") for text in texts]
    if any(len(point) != 2 for point in points):
        raise BadObject(f"a point in {name} is not 'x,y'. Correct it")
    what = f"a value in {name}"
    return polygon([parse_coordinate(text, what) for point in points for text in point], name)


def rotated_box_corners(parent: Element, *tags: str) -> list[float]:
    """Return eight coordinates from the five children that hold a centre, a size and radians."""
    x, y, width, height, angle = child_numbers(parent, *tags)
    if abs(angle) > 2 * math.pi + 0.01:
        raise BadObject(
            f"<{tags[-1]}> is {angle:g}, more than a full turn in radians. If the angles are "
            "in degrees, multiply them all by pi / 180"
        )
    return box_corners(x, y, width, height, angle)


def _text(element: Element) -> str:
    text = "".join(element.itertext()) if len(element) else element.text or ""
    return " ".join(normalize_unicode(text).split())

"""What every reader makes of a file, and the checks on numbers that they share."""

import itertools
import math
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from mmext.utils import UserError

from ..labels import MAX_NAME, Labels
from ..messages import quote
from ..problems import Problem

MAX_COORDINATE = 1e6
"""The largest coordinate, in pixels. Boxes are float32, which is good to 1/16 px there."""
MAX_ERRORS = 1000
"""The errors listed for one file, after which it is given up."""

# Stricter than float(), which also takes 'nan', 'inf' and '1_0'.
NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?")
WHOLE_NUMBER = re.compile(r"\+?(\d{1,9})(?:\.0*)?")
# JSON and YAML can also spell half of a surrogate pair, which cannot be printed or stored.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

Tag = tuple[str, ...]
"""An object's class in its format's own terms: words, an index, or names from narrow to wide."""
FindClass = Callable[[Tag], tuple[int, int]]
"""Gives a tag's class id and the difficulty that it includes, or raises :class:`BadObject`."""


class BadObject(Exception):
    """What is wrong with an object, and the remedy. ``file.at`` adds the file and the line."""


class RawObject(NamedTuple):
    """An object as its file has it.

    Attributes:
        corners: ``x1, y1, x2, y2...`` of four corners, whose order is kept, or of any other
            outline, which gets the smallest rectangle round it.
        tag: Its class, as ``(name,)``.
        line: Where it is in the file, for messages.
        difficulty: 0 for an ordinary object.
        crowd: It is always ignored.
    """

    corners: Sequence[float]
    tag: Tag
    line: int
    difficulty: int = 0
    crowd: bool = False


@dataclass
class LabelFile:
    """The objects that one file gives for one image, and what is wrong with the rest.

    Attributes:
        stated_size: The image's ``(width, height)``, if the file gives it.
        unit: What an object's ``line`` counts, as in :class:`Labels`.
        images: In a file for many images, each one's objects by its file name.
        categories: The classes that the file declares, by their ids.
        notes: Whatever else a format's ``read`` has for its other methods.
        left_out: The line and the kind of each shape that is valid but makes no box.
        in_pixels: The coordinates are known to be pixels, however small they are.
    """

    path: Path
    objects: list[RawObject] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    stated_size: tuple[int, int] | None = None
    unit: str = "line"
    images: dict[str, "LabelFile"] = field(default_factory=dict)
    categories: dict[str, str] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    left_out: list[tuple[int, str]] = field(default_factory=list)
    in_pixels: bool = False

    def add(
        self,
        corners: Sequence[float],
        name: str,
        line: int,
        difficulty: int = 0,
        crowd: bool = False,
    ) -> None:
        """Check an object's numbers, which may be text, and add it. See :class:`RawObject`."""
        values = [parse_coordinate(str(value), "a coordinate") for value in np.ravel(corners)]
        outline = polygon(values, "the outline")
        self.objects.append(RawObject(outline, (name,), line, difficulty, crowd))

    def image(self, name: str) -> "LabelFile":
        """Return what takes one image's objects, in a file for many images."""
        return self.images.setdefault(name, LabelFile(self.path, unit=self.unit))

    def all_objects(self) -> list[RawObject]:
        """Return the objects of all the file's images."""
        return self.objects + [one for image in self.images.values() for one in image.objects]

    def report(self, place: int | str, cause: str, severity: str = "error") -> None:
        """Record a problem at a line, or at a place such as ``'image 3'``."""
        place = place if isinstance(place, str) else f"{self.unit} {place}"
        self.problems.append(Problem(severity, f"{self.path}, {place}: {cause}."))

    def leave_out(self, line: int, kind: str) -> None:
        """Note a shape that makes no box, such as a point. A split gets one warning for all."""
        self.left_out.append((line, kind))

    def at(self, place: int | str) -> AbstractContextManager[None]:
        """Record a :class:`BadObject` from the block; past ``MAX_ERRORS``, give the file up."""
        return _Place(self, place)

    def recording_errors(self) -> AbstractContextManager[None]:
        """Record a ``UserError`` from the block, which ends the reading of the file."""
        return _Whole(self)

    def scale(self, x_factor: float, y_factor: float) -> None:
        """Multiply all coordinates, as to turn fractions into pixels."""
        factors = itertools.cycle((x_factor, y_factor))
        self.objects = [
            RawObject(list(map(operator.mul, one.corners, factors)), *one[1:])
            for one in self.objects
        ]

    def corners(self) -> np.ndarray:
        """Return float64 ``[N, 4, 2]``."""
        outlines = (one.corners for one in self.objects)
        boxes = [one if len(one) == 8 else four_corners(one) for one in outlines]
        return np.array(boxes, np.float64).reshape(-1, 4, 2)

    def labels(self, find_class: FindClass) -> Labels:
        """Return the objects whose class is known, and record a problem for each other one.

        Coordinates that look like fractions are refused, unless they are known to be ``in_pixels``.
        """
        kept, rows = [], []
        with self.recording_errors():
            for position, one in enumerate(self.objects):
                with self.at(one.line):
                    class_id, difficulty = find_class(one.tag)
                    rows.append((class_id, difficulty or one.difficulty, one.line, one.crowd))
                    kept.append(position)
        class_ids, difficulties, lines, crowd = np.array(rows, np.int64).reshape(-1, 4).T
        corners = self.corners() if len(kept) == len(self.objects) else self.corners()[kept]
        labels = Labels(corners, class_ids, difficulties, lines, crowd.astype(bool), self.unit)
        # Fractions overshoot 1 a little where an object is cut by the border.
        if not self.in_pixels and kept and np.abs(corners).max() < 1.5 and labels.has_area().any():
            self.report(
                lines[0],
                "the coordinates look like fractions of the image, but this format's are in "
                "pixels. Multiply them by the image's width and height",
            )
        return labels


class _Place:
    """:meth:`LabelFile.at`. Every object passes here, and a generator is three times as slow."""

    def __init__(self, file: LabelFile, place: int | str) -> None:
        self._file, self._place = file, place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, BadObject):
            return False
        self._file.report(self._place, str(error))
        if len(self._file.problems) >= MAX_ERRORS:
            raise UserError(
                f"{self._file.path}: not read further, after {MAX_ERRORS:,} errors. Check that it "
                "is a label file of this format."
            ) from None
        return True


class _Whole(AbstractContextManager[None]):
    """:meth:`LabelFile.recording_errors`."""

    def __init__(self, file: LabelFile) -> None:
        self._file = file

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, UserError):
            self._file.problems.append(Problem("error", str(error)))
        return isinstance(error, UserError)


def parse_coordinate(text: str, name: str, remedy: str = "Correct it") -> float:
    """Return the number in ``text``, which messages call ``name``."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if abs(value) <= MAX_COORDINATE and "_" not in text:
        return value
    if NUMBER.fullmatch(text):
        raise BadObject(
            f"{name} is {quote(text)}, beyond the limit of {MAX_COORDINATE:,.0f}. Give "
            "coordinates in pixels of the image"
        )
    if NUMBER.fullmatch(text.replace(",", "")):
        remedy = "Write numbers with a decimal point, and with no commas"
    raise BadObject(f"{name} is {quote(text)}, not a finite number such as 12.5. {remedy}")


def check_name(name: str) -> None:
    """Refuse a name from a file that cannot become a class, which logs and file names show."""
    if len(name) > MAX_NAME:
        raise BadObject(
            f"the class {quote(name)} is past the limit of {MAX_NAME} characters. Shorten it"
        )
    if _CONTROL.search(name) or not name.strip():
        raise BadObject(f"the class {quote(name)} is not plain text. Type the name again")


def parse_flag(text: str, name: str) -> int:
    """Return the value of a field such as ``difficult``; an empty one is 0."""
    text = {"": "0", "false": "0", "true": "1"}.get(text.lower(), text)
    whole = WHOLE_NUMBER.fullmatch(text)
    if not whole:
        raise BadObject(f"{name} is {quote(text)}. Write 0 or 1, or leave it out")
    return int(whole[1])


def box_corners(x: float, y: float, width: float, height: float, angle: float) -> list[float]:
    """Return the eight coordinates of a box with this centre, turned clockwise by radians."""
    if min(width, height) < 0:
        raise BadObject(f"the box is {width:g} wide and {height:g} high. Make both positive")
    cos, sin = math.cos(angle), math.sin(angle)
    corners = []
    for along, across in (-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5):
        u, v = along * width, across * height
        corners += [x + u * cos - v * sin, y + u * sin + v * cos]
    return corners


def upright_corners(x1: float, y1: float, x2: float, y2: float) -> list[float]:
    """Return the eight coordinates of a box with these opposite corners, from its top left."""
    (left, right), (top, bottom) = sorted((x1, x2)), sorted((y1, y2))
    return [left, top, right, top, right, bottom, left, bottom]


def polygon(values: list[float], name: str) -> list[float]:
    """Return ``values``, which messages call ``name``, if they make three or more points."""
    if len(values) % 2 or len(values) < 6:
        raise BadObject(
            f"a polygon needs an x and a y for each of three or more points, but {name} has "
            f"{len(values)} numbers. Correct it"
        )
    return values


def four_corners(outline: Sequence[float] | np.ndarray) -> Sequence[float]:
    """Return an outline of four points as it is, and the smallest rectangle round any other.

    The rectangle keeps the outline's direction: it starts at the corner nearest the first point,
    and winds the same way.
    """
    if len(outline) == 8:
        return list(outline)
    points = np.array(outline, np.float64).reshape(-1, 2)
    if len(points) == 5 and (points[0] == points[-1]).all():
        return list(outline[:8])
    # OpenCV works in float32, so the points are centred first to keep their precision.
    mean = points.mean(axis=0)
    points -= mean
    (x, y), (width, height), degrees = cv2.minAreaRect(points.astype(np.float32))
    box = np.array(box_corners(x, y, width, height, math.radians(degrees))).reshape(4, 2)
    if cv2.contourArea(points.astype(np.float32), oriented=True) < 0:
        box = box[::-1]
    first = np.linalg.norm(box - points[0], axis=1).argmin()
    return (np.roll(box, -first, axis=0) + mean).ravel().tolist()


def stated_size(width: object, height: object) -> tuple[int, int] | None:
    """Return the image size that a label file claims. Tools write 0 or nothing if unknown."""
    sides = [WHOLE_NUMBER.fullmatch(str(side)) for side in (width, height)]
    values = [int(side[1]) if side else 0 for side in sides]
    return (values[0], values[1]) if all(values) else None

"""The labels of one image, whatever their format, and the lookup of classes by name."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mmext.utils import UserError
from mmext.utils.text import format_names

from .io.text import normalize_unicode
from .messages import quote

MAX_NAME = 200
"""The most characters in the name of a class that is found from the files."""


@dataclass(frozen=True)
class Labels:
    """The N objects of one image, in the file's order.

    Attributes:
        corners: float64 ``[N, 4, 2]``, as ``(x, y)`` in pixels, in either winding.
        class_ids: int64 ``[N]``, indices into the classes that the reader was given.
        difficulty: int64 ``[N]``; 0 is an ordinary object.
        lines: int64 ``[N]``, each object's line in its file, counted from 1, for messages.
        crowd: bool ``[N]``: a region that stands for many objects, and is always ignored.
        unit: What ``lines`` counts: ``'line'``, or ``'annotation'`` in a COCO file.
    """

    corners: np.ndarray
    class_ids: np.ndarray
    difficulty: np.ndarray
    lines: np.ndarray
    crowd: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    unit: str = "line"

    def __post_init__(self) -> None:
        if not len(self.crowd):
            object.__setattr__(self, "crowd", np.zeros(len(self), bool))

    def __len__(self) -> int:
        return len(self.class_ids)

    def has_area(self) -> np.ndarray:
        """Find the objects that are more than a line or a point.

        Returns:
            bool ``[N]``, false where all four corners lie on one line.
        """
        return have_area(self.corners)


def have_area(corners: np.ndarray) -> np.ndarray:
    """Return bool ``[N]`` for ``[N, 4, 2]`` corners: false where all four lie on one line."""
    spokes = corners[:, 1:] - corners[:, :1]
    others = spokes[:, [2, 0, 1]]
    cross = spokes[..., 0] * others[..., 1] - spokes[..., 1] * others[..., 0]
    return np.abs(cross).max(axis=1) > 1e-6


class ClassIndex:
    """Finds a class by name, whatever its letter case and whether ``-``, ``_`` or spaces join it.

    Raises:
        UserError: ``classes`` is not a list of names that differ in more than those ways.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        if (
            not isinstance(classes, Sequence)
            or isinstance(classes, str)
            or not classes
            or not all(isinstance(name, str) and name.strip() for name in classes)
        ):
            raise UserError(
                f"The classes must be a tuple of names, got {classes!r}. Write them as in "
                "metainfo=dict(classes=('car', 'ship')); a single class needs its comma: ('car',)."
            )
        self.classes = tuple(classes)
        self._ids: dict[str, int] = {}
        for index, name in enumerate(classes):
            first = self._ids.setdefault(class_key(name), index)
            if first != index:
                raise UserError(
                    f"The classes {classes[first]!r} and {name!r} cannot be told apart, because "
                    "letter case, '-', '_' and spaces do not count. Remove or rename one."
                )

    def find(self, name: str) -> int | None:
        """Return the class's index, or None."""
        return self._ids.get(class_key(name))

    def explain_unknown(self, name: str) -> str:
        """Return the cause and the remedy for a name that :meth:`find` does not know."""
        near = difflib.get_close_matches(class_key(name[:MAX_NAME]), self._ids, n=1)
        hint = f" (is it {self.classes[self._ids[near[0]]]!r}?)" if near else ""
        return (
            f"unknown class {quote(name)}{hint}. Correct the name, or add it to "
            "metainfo=dict(classes=...) in the config, which has: "
            f"{format_names(self.classes, 100)}"
        )


def class_key(name: str) -> str:
    """Return the key by which class names match: case-folded, with ``-`` and ``_`` as spaces."""
    return re.sub(r"[\s_-]+", " ", normalize_unicode(name).casefold())

"""Reading one DOTA label file on its own."""

import os
from collections.abc import Sequence
from pathlib import Path

from .formats import dota
from .formats.objects import MAX_COORDINATE as MAX_COORDINATE  # A released name.
from .labels import ClassIndex, Labels
from .problems import raise_errors


def read_dota_labels(path: str | os.PathLike[str], classes: Sequence[str] | ClassIndex) -> Labels:
    """Read one image's label file.

    Headers above the first object, blank lines and ``# comments`` are passed over.
    Spaces, tabs, commas or semicolons separate the fields. A missing difficulty is 0. Class names
    match as :class:`ClassIndex` says. An empty file has no objects.

    Raises:
        UserError: Any other line is not exactly one object of one of ``classes``, or the file
            is refused by :func:`read_lines`.
    """
    index = classes if isinstance(classes, ClassIndex) else ClassIndex(classes)
    file = dota.read(Path(path))
    labels = file.labels(lambda tag: dota.find_class(tag, index))
    raise_errors(file.problems)
    return labels

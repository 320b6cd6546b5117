"""Whether the order of the labels' corners can hold a heading."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from mmext.datasets import Problem
from mmext.datasets.labels import ClassIndex
from mmext.structures.heading import heading_of
from mmext.utils import UserError
from mmext.utils.text import format_names

from .annotations import SplitAnnotations
from .problems import warning

# Of this many objects that point anywhere, 95% keep to a half circle once in a thousand times.
_MIN_OBJECTS = 24
_MIN_ELONGATION = 2


def heading_labels(heading: bool | Sequence[str], classes: Sequence[str]) -> tuple[int, ...]:
    """Return the labels of the classes that ``--heading`` names; with True, of all."""
    if isinstance(heading, bool):
        return tuple(range(len(classes))) if heading else ()
    names = [heading] if isinstance(heading, str) else heading
    labels = [ClassIndex(classes).find(name) for name in names]
    if None in labels:
        raise UserError(
            f"--heading names {names[labels.index(None)]!r}, which is no class of the data. Choose "
            f"from: {format_names(classes, 100)}."
        )
    return tuple(sorted({label for label in labels if label is not None}))


def check_headings(anns: SplitAnnotations) -> Iterator[Problem]:
    """Warn of the classes whose corners seem sorted, or whose front is often a flank."""
    angles = heading_of(torch.from_numpy(anns.corners), anns.front_side).numpy()
    elongated = anns.boxes[:, 2] >= _MIN_ELONGATION * anns.boxes[:, 3]
    # A box's angle is that of its long side, from the x axis. A heading is from the y axis.
    sideways = np.abs(np.cos(angles - anns.boxes[:, 4])) > math.sqrt(0.5)
    one_way, flanks = [], []
    for label in anns.heading_labels:
        rows = anns.usable & (anns.labels == label)
        if rows.sum() >= _MIN_OBJECTS and _share_in_half_circle(angles[rows]) >= 0.95:
            one_way.append(anns.classes[label])
        elif (rows & elongated).sum() >= _MIN_OBJECTS and sideways[rows & elongated].mean() > 0.25:
            flanks.append(anns.classes[label])
    if one_way:
        yield warning(
            "heading",
            f"{anns.name}: the order of the corners seems to hold no heading for "
            f"{format_names(one_way)}. The objects all point into one half of the circle, as when "
            "a tool starts each box at its top left. Unless they do point so, label their fronts, "
            "or give those classes no heading.",
        )
    if flanks:
        yield warning(
            "heading",
            f"{anns.name}: side {anns.front_side} is a long side of many objects of "
            f"{format_names(flanks)}, so they point sideways. If the arrows on the sheet are "
            "wrong, choose another side with --front-side, or with front_side in a config.",
        )


def _share_in_half_circle(angles: np.ndarray) -> float:
    """The most of these angles that any half circle holds, with a margin for rounded corners."""
    starts = np.sort(angles)
    ends = np.searchsorted(np.hstack([starts, starts + math.tau]), starts + math.pi + 0.05)
    return float((ends - np.arange(len(starts))).max() / len(starts))

"""Whether the order of the labels' corners can hold a heading."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config

from mmext.datasets import LoadRotatedAnnotations, Problem
from mmext.datasets.labels import ClassIndex
from mmext.engine.heading import heading_head, require_fitting_heading
from mmext.structures.heading import heading_of
from mmext.utils import UserError
from mmext.utils.arguments import Arguments
from mmext.utils.text import format_names

from .annotations import SplitAnnotations
from .problems import error, warning

# Of this many objects that point anywhere, 95% keep to a half circle once in a thousand times.
_MIN_OBJECTS = 24
_MIN_ELONGATION = 2


def check_heading_options(heading: Any, front_side: int | None, folder: Path, base: Any) -> None:
    """Raise :class:`UserError` for a ``--heading`` or ``--front-side`` that could not be met."""
    if front_side is not None:
        Arguments().integer("--front-side", front_side, 1, 4)
        if not heading:
            raise UserError("--front-side is for a heading. Add --heading.")
    if heading and not folder.is_dir():
        raise UserError(f"--heading is for a folder. In {folder}, give mmext.OBBHead the heading.")
    if heading and base is not None:
        raise UserError("Only the recipe's mmext.OBBHead predicts a heading. Leave out --base.")


def mark_headings(
    annotations: Sequence[SplitAnnotations], heading: bool | Sequence[str], front_side: int
) -> Iterator[Problem]:
    """Give a folder's classes of these names a heading, or with True all, and check their order."""
    for anns in annotations:
        if anns.classes:
            anns.heading_labels, anns.front_side = _labels(heading, anns.classes), front_side
            yield from _check(anns)


def mark_config_headings(annotations: Sequence[SplitAnnotations], cfg: Config) -> Iterator[Problem]:
    """Do the same for a config's data sets, as its head and its pipelines say."""
    try:
        require_fitting_heading(cfg)
    except UserError as failure:
        yield error("heading", str(failure))
    heading = (heading_head(cfg) or {}).get("heading")
    for anns in annotations:
        for step in anns.steps:
            if heading and isinstance(step, LoadRotatedAnnotations) and step.front_side:
                labels, listed = range(len(anns.classes)), isinstance(heading, list | tuple)
                anns.heading_labels = tuple(n for n in labels if not listed or n in heading)
                anns.front_side = step.front_side
                yield from _check(anns)


def _labels(heading: bool | Sequence[str], classes: Sequence[str]) -> tuple[int, ...]:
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


def _check(anns: SplitAnnotations) -> Iterator[Problem]:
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

"""The contact sheet: one picture of a few images with their labels."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from mmext.datasets.io.raster import open_raster
from mmext.datasets.io.stretch import ReadOptions
from mmext.utils import UserError, atomic_write
from mmext.utils.text import printable
from mmext.visualization.drawing import (
    MAX_COORDINATE,
    Colour,
    Outline,
    class_colour,
    draw_caption,
    draw_outlines,
)
from mmext.visualization.fonts import class_caption

from .annotations import SplitAnnotations, evenly_spaced

_WIDTH, _HEIGHT, _COLUMNS, _CELLS, _GAP, _FONT = 480, 384, 4, 12, 4, 12
_BACKGROUND, _WHITE, _RED = (24, 24, 24), (235, 235, 235), (255, 40, 40)
# Where the whole image would show its objects smaller than this, a cell shows a part of it.
_MIN_OBJECT_SIZE = 12

Faults = dict[str, np.ndarray]
"""A mask of a split's objects for each fault, by the fault's name."""


def draw_sheet(
    annotations: Sequence[tuple[SplitAnnotations, Faults]],
    path: Path,
    options: ReadOptions | None = None,
) -> bool:
    """Write the sheet, and return whether there was any image to show.

    Images are read with ``options``, or else as their pipeline reads them.
    """
    cells, names = [], list(dict.fromkeys(name for one, _ in annotations for name in one.classes))
    shown: set[str] = set()
    for anns, faults, image, focus in _choose_images(annotations):
        cells.append(
            _draw_cell(
                options or anns.options or ReadOptions("image"), anns, faults, image, focus, names
            )
        )
        shown.update(_class_name(anns, row) for row in anns.rows(image))
    if not cells:
        return False
    columns = math.ceil(len(cells) / math.ceil(len(cells) / _COLUMNS))
    cells += [np.zeros_like(cells[0])] * (-len(cells) % columns)
    rows = [np.hstack(cells[start : start + columns]) for start in range(0, len(cells), columns)]
    legend = [_caption(name, names) for name in names if name in shown]
    sheet = np.vstack([draw_caption(legend, rows[0].shape[1], _FONT + 3), *rows])
    try:
        with atomic_write(path) as partial:
            Image.fromarray(sheet).save(partial, quality=92)
    except OSError as failure:
        raise UserError(
            f"Cannot write the sheet {path}: {failure.strerror}. Name another with --sheet."
        ) from failure
    return True


def _choose_images(
    annotations: Sequence[tuple[SplitAnnotations, Faults]],
) -> list[tuple[SplitAnnotations, Faults, int, int | None]]:
    """Pick images, each with an object to show: faults, then rare classes, then any."""
    picks: dict[Path, tuple[int, int, int | None]] = {}
    for candidates, limit in ((_with_faults, 4), (_with_classes, 9), (_at_even_steps, _CELLS)):
        queues = [list(candidates(anns, faults)) for anns, faults in annotations]
        # Round-robin over the splits.
        for rank in range(max(map(len, queues), default=0)):
            for index, queue in enumerate(queues):
                if rank < len(queue) and len(picks) < limit:
                    anns, (image, focus) = annotations[index][0], queue[rank]
                    if np.isfinite(anns.sizes[image]).all():
                        picks.setdefault(anns.images[image].path, (index, image, focus))
    ordered = sorted(picks.values(), key=lambda pick: pick[0])
    return [(*annotations[index], image, focus) for index, image, focus in ordered]


def _with_faults(anns: SplitAnnotations, faults: Faults) -> Iterator[tuple[int, int | None]]:
    for mask in faults.values():
        for row in np.flatnonzero(mask)[:1]:
            yield anns.image_index[row], row


def _with_classes(anns: SplitAnnotations, faults: Faults) -> Iterator[tuple[int, int | None]]:
    labels, counts = np.unique(anns.labels, return_counts=True)
    for label in labels[counts.argsort(kind="stable")][:_CELLS]:
        rows = np.flatnonzero(anns.labels == label)
        yield anns.image_index[rows[len(rows) // 2]], rows[len(rows) // 2]


def _at_even_steps(anns: SplitAnnotations, faults: Faults) -> Iterator[tuple[int, int | None]]:
    filled = np.unique(anns.image_index)
    # Golden-ratio order, so that the first few already come from all over the split.
    for index in sorted(evenly_spaced(len(filled), _CELLS), key=lambda index: index * 0.618034 % 1):
        rows = anns.rows(filled[index])
        yield filled[index], rows[len(rows) // 2]
    if not len(filled):
        yield from ((image, None) for image in evenly_spaced(len(anns.images), 1))


def _draw_cell(
    options: ReadOptions,
    anns: SplitAnnotations,
    faults: Faults,
    image: int,
    focus: int | None,
    names: Sequence[str],
) -> np.ndarray:
    rows, extent = anns.rows(image), anns.sizes[image]
    low, high = _visible_region(anns, rows, focus, extent)
    zoom = min(np.array([_WIDTH, _HEIGHT]) / (high - low))
    size = ((high - low) * zoom).round().clip(1).astype(int)
    canvas = np.full((_HEIGHT, _WIDTH, 3), _BACKGROUND, np.uint8)
    part = None
    # With decode=False, a damaged image shows only here.
    with suppress(UserError), open_raster(anns.images[image].path, options) as raster:
        part = raster.read((*low, *np.maximum(high, low + 1)), size.tolist())
        canvas[: size[1], : size[0]] = part[..., 2::-1]

    corners = (anns.corners[rows] - low) * (size / (high - low))
    seen = (corners.max(axis=1) > 0).all(axis=1) & (np.abs(corners) < MAX_COORDINATE).all(
        axis=(1, 2)
    )
    marked: list[Outline] = []
    plain: list[Outline] = []
    for row, points in zip(rows[seen], corners[seen], strict=True):
        points, headed = (
            np.roll(points, 1 - anns.front_side, 0),
            anns.labels[row] in anns.heading_labels,
        )
        if fault := next((fault for fault, mask in faults.items() if mask[row]), None):
            marked.append(Outline(points, _RED, fault, headed))
        else:
            caption, colour = _caption(_class_name(anns, row), names)
            first = all(outline.colour != colour for outline in plain if outline.tag)
            plain.append(Outline(points, colour, caption if first else "", headed))
    draw_outlines(canvas, marked + plain, 1, _FONT - 1)

    title = f"{anns.name}: {_shorten(anns.images[image].path.name)}"
    words = [(f"{title} (part)" if (high - low < extent).any() else title, _WHITE)]
    counts = {fault: mask[rows].sum() for fault, mask in faults.items()}
    words += [(f"{count} {fault}", _RED) for fault, count in counts.items() if count]
    if part is None:
        words.append(("cannot be read", _RED))
    heading = draw_caption(words, _WIDTH, _FONT)[: round(1.6 * _FONT)]
    return np.pad(np.vstack([heading, canvas]), ((0, _GAP), (0, _GAP), (0, 0)))


def _visible_region(
    anns: SplitAnnotations, rows: np.ndarray, focus: int | None, extent: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The corners of the part of an image that its cell shows."""
    low, shown = np.zeros(2), extent
    if focus is not None:
        typical = np.median(anns.boxes[rows, 2:4].prod(axis=1)) ** 0.5
        cell = np.array([_WIDTH, _HEIGHT])
        if typical * min(cell / extent) < _MIN_OBJECT_SIZE:
            shown = np.minimum(cell * max(typical / (2 * _MIN_OBJECT_SIZE), 1), extent)
            low = (anns.boxes[focus, :2] - shown / 2).clip(0, extent - shown)
    return low.astype(int), low.astype(int) + shown.astype(int)


def _class_name(anns: SplitAnnotations, row: int) -> str:
    label = anns.labels[row]
    return anns.classes[label] if 0 <= label < len(anns.classes) else f"label {label}"


def _caption(name: str, names: Sequence[str]) -> tuple[str, Colour]:
    if name not in names:
        return name, _WHITE
    label = names.index(name)
    return class_caption(_shorten(name), label), class_colour(label)


def _shorten(text: str) -> str:
    text = printable(text)
    return text if len(text) <= 32 else f"{text[:14]}...{text[-15:]}"

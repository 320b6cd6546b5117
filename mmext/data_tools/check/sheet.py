"""One picture of a few images with their labels."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mmext.datasets import read_image
from mmext.utils import UserError, atomic_write
from mmext.utils.text import printable
from mmext.visualization.drawing import Outline, class_colour, draw_caption, draw_outlines

from .survey import Survey, spread

_WIDTH, _HEIGHT, _COLUMNS, _CELLS, _GAP, _FONT = 480, 384, 4, 12, 4, 12
_PAPER, _WHITE, _RED = (24, 24, 24), (235, 235, 235), (255, 40, 40)
# Where the whole image would show its objects smaller than this, a cell shows a part of it.
_LEAST_SIZE = 12

Faults = dict[str, np.ndarray]
"""A mask of a survey's objects for each fault, by the fault's name."""


def draw_sheet(surveys: Sequence[tuple[Survey, Faults]], path: Path) -> bool:
    """Write the sheet, and return whether there was any image to show."""
    cells, names = [], list(dict.fromkeys(name for one, _ in surveys for name in one.classes))
    shown: set[str] = set()
    for survey, faults, image, focus in _choose(surveys):
        try:
            pixels = read_image(survey.images[image].path, "image")
        except UserError:  # With decode=False, a damaged image shows only here.
            pixels = None
        cells.append(_cell(pixels, survey, faults, image, focus, names))
        del pixels
        shown.update(_name(survey, row) for row in survey.rows(image))
    if not cells:
        return False
    columns = math.ceil(len(cells) / math.ceil(len(cells) / _COLUMNS))
    cells += [np.zeros_like(cells[0])] * (-len(cells) % columns)
    rows = [np.hstack(cells[start : start + columns]) for start in range(0, len(cells), columns)]
    legend = [(_short(name), class_colour(i)) for i, name in enumerate(names) if name in shown]
    sheet = np.vstack([draw_caption(legend, rows[0].shape[1], _FONT + 3), *rows])
    try:
        with atomic_write(path) as partial:
            Image.fromarray(sheet).save(partial, quality=92)
    except OSError as failure:
        raise UserError(
            f"Cannot write the sheet {path}: {failure.strerror}. Name another with --sheet."
        ) from failure
    return True


def _choose(
    surveys: Sequence[tuple[Survey, Faults]],
) -> list[tuple[Survey, Faults, int, int | None]]:
    """Pick images, each with an object to show: faults, then rare classes, then any."""
    picks: dict[Path, tuple[int, int, int | None]] = {}
    for wishes, room in ((_with_faults, 4), (_with_classes, 9), (_at_even_steps, _CELLS)):
        queues = [list(wishes(survey, faults)) for survey, faults in surveys]
        # The splits take turns.
        for turn in range(max(map(len, queues), default=0)):
            for index, queue in enumerate(queues):
                if turn < len(queue) and len(picks) < room:
                    survey, (image, focus) = surveys[index][0], queue[turn]
                    if np.isfinite(survey.sizes[image]).all():
                        picks.setdefault(survey.images[image].path, (index, image, focus))
    ordered = sorted(picks.values(), key=lambda pick: pick[0])
    return [(*surveys[index], image, focus) for index, image, focus in ordered]


def _with_faults(survey: Survey, faults: Faults) -> Iterator[tuple[int, int | None]]:
    for mask in faults.values():
        for row in np.flatnonzero(mask)[:1]:
            yield survey.image[row], row


def _with_classes(survey: Survey, faults: Faults) -> Iterator[tuple[int, int | None]]:
    labels, counts = np.unique(survey.labels, return_counts=True)
    for label in labels[counts.argsort(kind="stable")][:_CELLS]:
        rows = np.flatnonzero(survey.labels == label)
        yield survey.image[rows[len(rows) // 2]], rows[len(rows) // 2]


def _at_even_steps(survey: Survey, faults: Faults) -> Iterator[tuple[int, int | None]]:
    filled = np.unique(survey.image)
    # In this order, the first few already come from all over the split.
    for index in sorted(spread(len(filled), _CELLS), key=lambda index: index * 0.618034 % 1):
        rows = survey.rows(filled[index])
        yield filled[index], rows[len(rows) // 2]
    if not len(filled):
        yield from ((image, None) for image in spread(len(survey.images), 1))


def _cell(
    pixels: np.ndarray | None,
    survey: Survey,
    faults: Faults,
    image: int,
    focus: int | None,
    names: Sequence[str],
) -> np.ndarray:
    rows, extent = survey.rows(image), survey.sizes[image]
    low, high = _view(survey, rows, focus, extent)
    zoom = min(np.array([_WIDTH, _HEIGHT]) / (high - low))
    size = ((high - low) * zoom).round().clip(1).astype(int)
    canvas = np.full((_HEIGHT, _WIDTH, 3), _PAPER, np.uint8)
    if pixels is not None:
        part = pixels[low[1] : high[1], low[0] : high[0]]
        method = cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR
        canvas[: size[1], : size[0]] = cv2.resize(part, size, interpolation=method)[..., ::-1]

    corners = (survey.corners[rows] - low) * (size / (high - low))
    # OpenCV draws in 32-bit integers.
    seen = (corners.max(axis=1) > 0).all(axis=1) & (np.abs(corners) < 2**20).all(axis=(1, 2))
    marked: list[Outline] = []
    plain: list[Outline] = []
    for row, points in zip(rows[seen], corners[seen], strict=True):
        name = _name(survey, row)
        if fault := next((fault for fault, mask in faults.items() if mask[row]), None):
            marked.append(Outline(points, _RED, fault))
        else:
            colour = class_colour(names.index(name)) if name in names else _WHITE
            first = all(outline.colour != colour for outline in plain if outline.tag)
            plain.append(Outline(points, colour, _short(name) if first else ""))
    canvas = draw_outlines(canvas, marked + plain, 1, _FONT - 1)

    title = f"{survey.name}: {_short(survey.images[image].path.name)}"
    words = [(title + " (part)" * bool((high - low < extent).any()), _WHITE)]
    counts = {fault: mask[rows].sum() for fault, mask in faults.items()}
    words += [(f"{count} {fault}", _RED) for fault, count in counts.items() if count]
    words += [("cannot be read", _RED)] * (pixels is None)
    caption = draw_caption(words, _WIDTH, _FONT)[: round(1.6 * _FONT)]
    return np.pad(np.vstack([caption, canvas]), ((0, _GAP), (0, _GAP), (0, 0)))


def _view(
    survey: Survey, rows: np.ndarray, focus: int | None, extent: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The corners of the part of an image that its cell shows."""
    low, window = np.zeros(2), extent
    if focus is not None:
        typical = np.median(survey.boxes[rows, 2:4].prod(axis=1)) ** 0.5
        cell = np.array([_WIDTH, _HEIGHT])
        if typical * min(cell / extent) < _LEAST_SIZE:
            window = np.minimum(cell * max(typical / (2 * _LEAST_SIZE), 1), extent)
            low = (survey.boxes[focus, :2] - window / 2).clip(0, extent - window)
    return low.astype(int), low.astype(int) + window.astype(int)


def _name(survey: Survey, row: int) -> str:
    label = survey.labels[row]
    return survey.classes[label] if 0 <= label < len(survey.classes) else f"label {label}"


def _short(text: str) -> str:
    text = printable(text)
    return text if len(text) <= 32 else f"{text[:14]}...{text[-15:]}"

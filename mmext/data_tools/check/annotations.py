"""A split's images, with all their objects in flat arrays."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmext.datasets import LabelledImage, LoadImage
from mmext.datasets.io.stretch import ReadOptions
from mmext.structures import corners_to_boxes
from mmext.utils.text import format_names

from .imagery import ImageFacts


class SplitAnnotations:
    """One split, or a sample of it, with I images and N objects.

    Attributes:
        name: Such as ``'train'``.
        classes: The names, by label.
        images: The I images with their labels.
        sizes: ``[I, 2]``, each image's ``(width, height)``; NaN where it could not be read.
        steps: The transforms that the images pass through.
        format: The label format, or the name of another package's data set.
        facts: What each image that could be opened holds, by path.
        image_index: ``[N]``, the index of each object's image.
        corners: ``[N, 4, 2]`` in pixels.
        boxes: ``[N, 5]`` as ``(cx, cy, long side, short side, angle)``.
        labels: ``[N]`` indices into ``classes``.
        ignored: ``[N]``: crowds, and what else the data set marks so.
        difficult: ``[N]``: those, and the objects that are marked as difficult.
        no_area: ``[N]``: without area.
        off_image: ``[N]``: the centre lies outside the image.
        usable: ``[N]``: not ignored and with an area, so that it is a training target.
        heading_labels: The labels of the classes that are to have a heading.
        front_side: The side of their corners that is the front.
    """

    heading_labels: tuple[int, ...] = ()
    front_side = 1

    def __init__(
        self,
        name: str,
        classes: Sequence[str],
        images: Sequence[LabelledImage],
        sizes: Sequence[tuple[int, int] | None],
        steps: Sequence[Any] = (),
        format: str | None = None,
    ) -> None:
        self.name, self.classes, self.images = name, tuple(classes), images
        self.steps, self.format = steps, format
        self.facts: dict[Path, ImageFacts] = {}
        groups = [image.labels for image in images]
        counts = np.array([len(group) for group in groups], int)
        self._starts = np.concatenate([[0], counts.cumsum()])
        self.image_index = np.repeat(np.arange(len(groups)), counts)
        self.corners = np.concatenate([np.zeros((0, 4, 2)), *(group.corners for group in groups)])
        self.labels = np.concatenate([np.zeros(0, int), *(group.class_ids for group in groups)])
        none = np.zeros(0, bool)
        self.ignored = np.concatenate([none, *(group.crowd for group in groups)])
        marked = np.concatenate([none, *(group.difficulty > 0 for group in groups)])
        self.difficult = self.ignored | marked
        self.no_area = ~np.concatenate([none, *(group.has_area() for group in groups)])
        self.usable = ~(self.ignored | self.no_area)
        blocks = torch.from_numpy(self.corners).split(2**16)
        self.boxes = torch.cat([corners_to_boxes(block) for block in blocks]).numpy()
        self._set_sizes(sizes)

    def set_facts(self, facts: dict[Path, ImageFacts]) -> None:
        """Take what opening the images showed, with their sizes."""
        self.facts = facts
        self._set_sizes(
            [facts[one.path].size if one.path in facts else None for one in self.images]
        )

    def _set_sizes(self, sizes: Sequence[tuple[int, int] | None]) -> None:
        self.sizes = np.array([size or (np.nan, np.nan) for size in sizes], float).reshape(-1, 2)
        centres = self.boxes[:, :2]
        self.off_image = np.asarray(
            ((centres < 0) | (centres > self.sizes[self.image_index])).any(axis=1)
        )

    @property
    def options(self) -> ReadOptions | None:
        """The bands and the stretch of the first ``mmext.LoadImage`` among the steps."""
        return next((step.options for step in self.steps if isinstance(step, LoadImage)), None)

    def rows(self, image: int) -> np.ndarray:
        """Return the indices of one image's objects."""
        return np.arange(self._starts[image], self._starts[image + 1])

    def nonempty_images(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each image of known size that has usable objects, with their indices."""
        for image in np.unique(self.image_index[self.usable]).tolist():
            if np.isfinite(self.sizes[image]).all():
                rows = self.rows(image)
                yield image, rows[self.usable[rows]]

    def locations(self, mask: np.ndarray) -> str:
        """Say where the first few of the objects in the mask ``mask`` are labelled."""
        rows = np.flatnonzero(mask)
        names = [self._location(row) for row in rows[:3]]
        # The rest are only counted, so they need no text.
        return format_names(names + [""] * (len(rows) - len(names)), limit=3)

    def _location(self, row: int) -> str:
        image, number = (
            self.images[self.image_index[row]],
            row - self._starts[self.image_index[row]],
        )
        if image.label_file is None:
            return f"object {number + 1} of {image.path}"
        return f"{image.label_file} {image.labels.unit} {image.labels.lines[number]}"


def evenly_spaced(total: int, limit: int) -> list[int]:
    """Return up to ``limit`` indices below ``total``, at even steps."""
    return np.linspace(0, total - 1, min(total, limit)).round().astype(int).tolist()

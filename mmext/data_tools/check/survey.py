"""A split's images, with all their objects in flat arrays."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from mmext.datasets import LabelledImage
from mmext.structures import corners_to_boxes
from mmext.utils.text import format_names


class Survey:
    """One split, or a sample of it, with I images and N objects.

    Attributes:
        name: Such as ``'train'``.
        classes: The names, by label.
        images: The I images with their labels.
        sizes: ``[I, 2]``, each image's ``(width, height)``; NaN where it could not be read.
        steps: The transforms that the images pass through.
        format: The label format, or the name of another package's data set.
        image: ``[N]``, the index of each object's image.
        corners: ``[N, 4, 2]`` in pixels.
        boxes: ``[N, 5]`` as ``(cx, cy, long side, short side, angle)``.
        labels: ``[N]`` indices into ``classes``.
        ignored: ``[N]``: crowds, and what else the data set marks so.
        difficult: ``[N]``: those, and the objects that are marked as difficult.
        flat: ``[N]``: without area.
        off: ``[N]``: the centre lies outside the image.
        usable: ``[N]``: neither ignored nor flat, so that training takes it as a target.
    """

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
        self.sizes = np.array([size or (np.nan, np.nan) for size in sizes], float).reshape(-1, 2)
        groups = [image.labels for image in images]
        counts = np.array([len(group) for group in groups], int)
        self._starts = np.concatenate([[0], counts.cumsum()])
        self.image = np.repeat(np.arange(len(groups)), counts)
        self.corners = np.concatenate([np.zeros((0, 4, 2)), *(group.corners for group in groups)])
        self.labels = np.concatenate([np.zeros(0, int), *(group.class_ids for group in groups)])
        none = np.zeros(0, bool)
        self.ignored = np.concatenate([none, *(group.crowd for group in groups)])
        marked = np.concatenate([none, *(group.difficulty > 0 for group in groups)])
        self.difficult = self.ignored | marked
        self.flat = ~np.concatenate([none, *(group.has_area() for group in groups)])
        self.usable = ~(self.ignored | self.flat)
        blocks = torch.from_numpy(self.corners).split(2**16)
        self.boxes = torch.cat([corners_to_boxes(block) for block in blocks]).numpy()
        centres = self.boxes[:, :2]
        self.off = np.asarray(((centres < 0) | (centres > self.sizes[self.image])).any(axis=1))

    def rows(self, image: int) -> np.ndarray:
        """Return the indices of one image's objects."""
        return np.arange(self._starts[image], self._starts[image + 1])

    def filled(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each image of known size that has usable objects, with their indices."""
        for image in np.unique(self.image[self.usable]).tolist():
            if np.isfinite(self.sizes[image]).all():
                rows = self.rows(image)
                yield image, rows[self.usable[rows]]

    def places(self, chosen: np.ndarray) -> str:
        """Say where the first few of the objects in the mask ``chosen`` are labelled."""
        rows = np.flatnonzero(chosen)
        names = [self._place(row) for row in rows[:3]]
        return format_names(names + [""] * (len(rows) - len(names)), limit=3)

    def _place(self, row: int) -> str:
        image, number = self.images[self.image[row]], row - self._starts[self.image[row]]
        if image.label_file is None:
            return f"object {number + 1} of {image.path}"
        return f"{image.label_file} {image.labels.unit} {image.labels.lines[number]}"


def spread(total: int, most: int) -> list[int]:
    """Return up to ``most`` indices below ``total``, at even steps."""
    return np.linspace(0, total - 1, min(total, most)).round().astype(int).tolist()

"""One image's detections and ground truth, as NumPy arrays."""

from dataclasses import InitVar, dataclass, replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

_Self = TypeVar("_Self", bound="Detections")


@dataclass(frozen=True)
class Detections:
    """What a model found in one image.

    Attributes:
        boxes: float32 ``[N, 5]`` as ``(cx, cy, w, h, angle)``, in the original image's pixels and
            in radians, clockwise.
        labels: int64 ``[N]`` class indices.
        scores: ``[N]``.
        heading_labels: The labels of the classes that have a heading. Their boxes are written as
            in :class:`~mmext.structures.HeadedBoxes`.
    """

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    if TYPE_CHECKING:
        heading_labels: tuple[int, ...] = ()
    else:  # An InitVar survives `replace`, and leaves `asdict` and `astuple` their three arrays.
        heading_labels: InitVar[tuple[int, ...]] = ()

        def __post_init__(self, heading_labels):
            vars(self).update(heading_labels=heading_labels)

    @property
    def headed(self) -> np.ndarray:
        """bool ``[N]``, true for the objects that have a heading."""
        return np.isin(self.labels, self.heading_labels)

    @property
    def headings(self) -> np.ndarray:
        """``[N]`` degrees clockwise from the image's up, from 0 to 360; NaN where there is none."""
        return np.where(self.headed, np.degrees(self.boxes[:, 4].astype(float)) % 360, np.nan)

    def select(self: _Self, rows: np.ndarray) -> _Self:
        """Take some of the detections.

        Args:
            rows: A bool ``[N]`` mask, or indices.

        Returns:
            A copy of those.
        """
        boxes, labels, scores = self.boxes[rows], self.labels[rows], self.scores[rows]
        return replace(self, boxes=boxes, labels=labels, scores=scores)


@dataclass(frozen=True)
class GroundTruth:
    """The labelled objects of one image.

    Attributes:
        boxes: float32 ``[N, 5]`` as ``(cx, cy, w, h, angle)``, in the original image's pixels and
            in radians, clockwise.
        labels: int64 ``[N]`` class indices.
        ignored: bool ``[N]``, true for difficult objects, which need not be found.
    """

    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray

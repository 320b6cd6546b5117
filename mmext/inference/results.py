"""What a :class:`Detector` returns for one image."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import InitVar, dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch
from PIL import Image

from mmext.datasets import LoadImage
from mmext.datasets.io.tile_reader import TileReader
from mmext.evaluation import Detections
from mmext.structures import boxes_to_corners
from mmext.utils import UserError
from mmext.utils.arguments import Arguments
from mmext.utils.text import format_names, printable

from .inputs import ImageLike, ImageOpener, ImageSource
from .picture import detection_picture

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Detection:
    """One object of :class:`ImageDetections`, with its row of each of their arrays."""

    name: str
    label: int
    score: float
    box: np.ndarray
    corners: np.ndarray
    heading: float | None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Detection):
            return NotImplemented
        return all(map(np.array_equal, vars(self).values(), vars(other).values()))


@dataclass(frozen=True, eq=False, repr=False)
class ImageDetections(Detections):
    """The objects that a :class:`Detector` found in one image.

    ``len`` counts them. An integer index and iteration give single objects, each with a ``name``,
    ``label``, ``score``, ``box``, ``corners`` and ``heading``. A slice, a mask or a list of indices
    gives a copy of those. Like any :class:`~mmext.evaluation.Detections` it is true even if empty.

    Attributes:
        boxes: float32 ``[N, 5]`` as ``(cx, cy, w, h, angle)``, in pixels and radians, clockwise.
        labels: int64 ``[N]`` indices into ``classes``.
        scores: float32 ``[N]``.
        heading_labels: The labels of the classes that have a heading.
        classes: The model's class names.
        size: The upright image's ``(width, height)``.
        source: Internal: where :meth:`picture` finds the image.

    Example:
        >>> boxes = np.array([[50, 30, 40, 10, 0], [90, 60, 8, 6, 0]], np.float32)
        >>> labels, scores = np.array([0, 1]), np.array([0.9, 0.4])
        >>> found = ImageDetections(boxes, labels, scores, classes=("car", "bus"), size=(128, 96))
        >>> found
        <ImageDetections of 128 x 96 pixels: 1 car, 1 bus>
        >>> found[found.scores > 0.5].names, found[-1].name
        (array(['car'], dtype='<U3'), 'bus')
    """

    if TYPE_CHECKING:
        classes: tuple[str, ...] = ()
        size: tuple[int, int] = (0, 0)
        source: ImageSource | None = None
    else:  # InitVars, for the reason that `heading_labels` is one.
        classes: InitVar[tuple[str, ...]] = ()
        size: InitVar[tuple[int, int]] = (0, 0)
        source: InitVar[ImageSource | None] = None

        def __post_init__(self, heading_labels, classes, size, source):
            super().__post_init__(heading_labels)
            vars(self).update(classes=classes, size=size, source=source)

    @property
    def names(self) -> np.ndarray:
        """str ``[N]``, each object's class. So ``found[found.names == "car"]`` are the cars."""
        return np.array(self._class_names(), str)[self.labels]

    @property
    def corners(self) -> np.ndarray:
        """The boxes as float64 ``[N, 4, 2]`` corners."""
        return boxes_to_corners(torch.from_numpy(self.boxes.astype(np.float64))).numpy()

    def picture(self, image: ImageLike | None = None, *, longest_side: int = 8192) -> Image.Image:
        """Draw the objects on a copy of their image.

        Args:
            image: The image. It is needed only for one in memory that you no longer hold, after
                its detector's next call or after pickling. A file is read again.
            longest_side: A longer image's picture is shrunk to this.

        Returns:
            An RGB picture, which has ``save`` and ``show``.
        """
        Arguments().integer("longest_side", longest_side)
        source = self.source or ImageSource(ImageOpener(LoadImage()), None)
        if (image := source.get() if image is None else image) is None:
            raise UserError("A result does not keep its image in memory. Call picture(image).")
        with source.opener.open(image) as reader:
            if reader.size != self.size:
                raise UserError(
                    f"The objects are of an image of {self.size} pixels, and this one has "
                    f"{reader.size}. Give the image that they were found in."
                )
            if max(reader.size) <= longest_side:
                reader = TileReader(reader.whole().copy())
            classes = self._class_names()
            drawn = detection_picture(reader, self, classes, longest_side, enlarge=False)
        return Image.fromarray(drawn[..., ::-1])

    def to_json(self, indent: int | None = None) -> str:
        """Describe the objects as ``detections.json`` does.

        Args:
            indent: As for ``json.dumps``.

        Returns:
            A JSON object with ``version``, ``width``, ``height`` and ``objects``.
        """
        return json.dumps({"version": FORMAT_VERSION, **image_json(self)}, indent=indent)

    def _class_names(self) -> list[str]:
        unnamed = range(len(self.classes), self.labels.max(initial=-1) + 1)
        return [*self.classes, *(f"class-{label}" for label in unnamed)]

    def __len__(self) -> int:
        return len(self.labels)

    def __bool__(self) -> bool:
        # Released programs may tell a result from None by `if found`.
        return True

    def __iter__(self) -> Iterator[Detection]:
        headings = [None if math.isnan(one) else one for one in self.headings.tolist()]
        plain = self.names.tolist(), self.labels.tolist(), self.scores.tolist()
        return map(Detection, *plain, self.boxes, self.corners, headings)

    @overload
    def __getitem__(self, rows: int) -> Detection: ...

    @overload
    def __getitem__(self, rows: slice | Sequence[int] | np.ndarray) -> "ImageDetections": ...

    def __getitem__(self, rows: Any) -> "Detection | ImageDetections":
        rows = rows.tolist() if isinstance(rows, torch.Tensor) else rows
        if isinstance(rows, str | tuple | bool | np.bool_ | None) or np.ndim(rows) > 1:
            raise TypeError(
                f"Detections take an integer, a slice, a mask or a list as index, got {rows!r}. "
                "For a class, write found[found.names == NAME]."
            )
        picked = np.arange(len(self))[rows]
        some = self.select(np.atleast_1d(picked))
        return next(iter(some)) if isinstance(picked, Integral) else some

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Detections):
            return NotImplemented
        compared = ("boxes", "labels", "scores", "heading_labels")
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in compared)

    def __repr__(self) -> str:
        counts = [f"{n} {name}" for name, n in Counter(self.names.tolist()).most_common()]
        listed = printable(format_names(counts, 8)) or "no objects"
        return f"<ImageDetections of {self.size[0]} x {self.size[1]} pixels: {listed}>"


def image_json(found: ImageDetections) -> dict[str, Any]:
    """Return an image's size and objects as plain data."""
    return {"width": found.size[0], "height": found.size[1], "objects": objects_json(found)}


def objects_json(found: ImageDetections) -> list[dict[str, Any]]:
    """Return the objects as every JSON file of ``mmext detect`` has them."""
    return [
        {
            "class": one.name,
            "label": one.label,
            "score": round(one.score, 6),
            "box": [*(round(v, 2) for v in one.box[:4].tolist()), round(float(one.box[4]), 6)],
            "corners": one.corners.round(2).tolist(),
            **({} if one.heading is None else {"heading": round(one.heading, 2) % 360}),
        }
        for one in found
    ]

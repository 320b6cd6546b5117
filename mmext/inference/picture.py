"""A picture of an image's detections, in little more memory than the picture."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch

from mmext.datasets.io.tile_reader import TileReader
from mmext.evaluation import Detections
from mmext.structures import boxes_to_corners
from mmext.visualization.drawing import Outline, class_colour, draw_outlines
from mmext.visualization.fonts import class_caption

_MIN_SIDE = 512


def detection_picture(
    reader: TileReader,
    found: Detections,
    classes: Sequence[str],
    longest_side: int,
    *,
    enlarge: bool = True,
) -> np.ndarray:
    """Return a BGR picture of an image with its detections. This may draw on the image itself.

    An image that is longer than ``longest_side`` is shrunk, and with ``enlarge`` a very small one
    is enlarged.
    """
    size = np.array(reader.size)
    zoom = min(math.ceil(_MIN_SIDE / size.max()) if enlarge else 1, longest_side / size.max())
    shown = np.maximum((size * zoom).round().astype(int), 1)
    image = reader.shrunk(tuple(shown.tolist())) if zoom < 1 else reader.whole()
    image = np.ascontiguousarray(np.atleast_3d(image)[..., :3])
    if zoom > 1:
        image = cv2.resize(image, shown.tolist(), interpolation=cv2.INTER_CUBIC)
    # A pipeline's own loading step may give any depth and any number of channels.
    if image.dtype != np.uint8:
        image = cv2.normalize(image, np.empty(0), 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    if image.shape[2:] != (3,):
        image = cv2.merge([np.atleast_3d(image)[..., 0]] * 3)
    corners = boxes_to_corners(torch.from_numpy(found.boxes)).numpy() * (shown / size)
    names = [class_caption(name, label) for label, name in enumerate(classes)]
    rows = zip(corners, found.labels.tolist(), found.scores, found.headed, strict=True)
    outlines = [
        Outline(points, class_colour(label)[::-1], f"{names[label]} {score:.2f}", headed)
        for points, label, score, headed in rows
    ]
    # A thick line would hide the objects of a shrunken image.
    draw_outlines(image, outlines, 1 if zoom < 1 else 2, 12)
    return image

"""An image with its hits, misses and false alarms."""

import io
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from PIL import Image

from mmext.structures import boxes_to_corners
from mmext.visualization.drawing import Outline, draw_caption, draw_outlines

from .. import Detections, GroundTruth
from ..mistakes import FALSE_ALARMS, MISSES, Outcome

COLOURS = {
    "hit": (70, 220, 120),
    "miss": (255, 214, 40),
    "false alarm": (255, 90, 110),
    "ignored": (160, 160, 160),
}
# A picture's longer side, in pixels.
_LEAST_SIDE, _MOST_SIDE = 960, 1600
_FONT_SIZE = 14


def draw_mistakes(
    image: np.ndarray,
    found: Detections,
    truth: GroundTruth,
    outcomes: tuple[np.ndarray, np.ndarray],
    classes: Sequence[str],
) -> bytes:
    """Return a JPEG of the uint8 BGR image, with the outcomes of its detections and objects."""
    side = max(image.shape[:2])
    zoom = min(max(side, _LEAST_SIDE), _MOST_SIDE) / side
    size = [max(round(length * zoom), 1) for length in image.shape[1::-1]]
    image = cv2.resize(image, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)

    outlines = []
    for name, boxes, results, kinds in (
        ("miss", truth, outcomes[1], MISSES),
        ("false alarm", found, outcomes[0], FALSE_ALARMS),
        ("hit", found, outcomes[0], [Outcome.HIT]),
        ("ignored", truth, outcomes[1], [Outcome.IGNORED]),
    ):
        corners = boxes_to_corners(torch.tensor(boxes.boxes, dtype=torch.float64)).numpy() * zoom
        # A diverged model's boxes would overflow the drawing.
        drawable = (np.abs(corners) < 1e6).all(axis=(1, 2))
        for index in np.flatnonzero(np.isin(results, kinds) & drawable):
            tag = f"{classes[boxes.labels[index]]}: {Outcome(results[index]).words}"
            outlines.append(Outline(corners[index], COLOURS[name], tag if len(kinds) > 1 else ""))

    drawn = draw_outlines(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), outlines, 2, _FONT_SIZE)
    legend = draw_caption(list(COLOURS.items()), drawn.shape[1], _FONT_SIZE + 2)
    file = io.BytesIO()
    # Colour at half the resolution would smear thin lines.
    Image.fromarray(np.vstack([drawn, legend])).save(file, "JPEG", quality=85, subsampling=0)
    return file.getvalue()

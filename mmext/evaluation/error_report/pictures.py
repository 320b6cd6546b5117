"""An image with its hits, misses and false alarms."""

import io
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from PIL import Image

from mmext.structures import boxes_to_corners
from mmext.visualization.drawing import Outline, draw_caption, draw_outlines
from mmext.visualization.fonts import class_caption

from ..instances import Detections, GroundTruth
from ..outcomes import FALSE_ALARMS, MISSES, MatchOutcome

COLOURS = {
    "hit": (70, 220, 120),
    "miss": (255, 214, 40),
    "false alarm": (255, 90, 110),
    "ignored": (160, 160, 160),
}
# A picture's longer side, in pixels.
_MIN_SIDE, _MAX_SIDE = 960, 1600
_FONT_SIZE = 14


def draw_errors(
    image: np.ndarray,
    found: Detections,
    truth: GroundTruth,
    outcomes: tuple[np.ndarray, np.ndarray],
    classes: Sequence[str],
) -> bytes:
    """Return a JPEG of the uint8 BGR image, with the outcomes of its detections and objects."""
    side = max(image.shape[:2])
    zoom = min(max(side, _MIN_SIDE), _MAX_SIDE) / side
    size = [max(round(length * zoom), 1) for length in image.shape[1::-1]]
    image = cv2.resize(image, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)

    outlines = []
    for name, boxes, results, kinds in (
        ("miss", truth, outcomes[1], MISSES),
        ("false alarm", found, outcomes[0], FALSE_ALARMS),
        ("hit", found, outcomes[0], [MatchOutcome.HIT]),
        ("ignored", truth, outcomes[1], [MatchOutcome.IGNORED]),
    ):
        corners = boxes_to_corners(torch.tensor(boxes.boxes, dtype=torch.float64)).numpy() * zoom
        for index in np.flatnonzero(np.isin(results, kinds)):
            label = boxes.labels[index]
            tag = f"{class_caption(classes[label], label)}: {MatchOutcome(results[index]).words}"
            tag, headed = tag if len(kinds) > 1 else "", label in found.heading_labels
            outlines.append(Outline(corners[index], COLOURS[name], tag, headed))

    drawn = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
    draw_outlines(drawn, outlines, 2, _FONT_SIZE)
    legend = draw_caption(list(COLOURS.items()), drawn.shape[1], _FONT_SIZE + 2)
    file = io.BytesIO()
    # Colour at half the resolution would smear thin lines.
    Image.fromarray(np.vstack([drawn, legend])).save(file, "JPEG", quality=85, subsampling=0)
    return file.getvalue()

"""How far from their objects' headings the hits point."""

from collections.abc import Sequence

import numpy as np

from .instances import Detections, GroundTruth
from .matching import concatenate_images
from .ranking import rank_detections

TOLERANCE = 20
"""The degrees within which a heading counts as right."""


def heading_errors(
    images: Sequence[tuple[Detections, GroundTruth]], num_classes: int, iou_thr: float
) -> dict[int, np.ndarray]:
    """Return each hit's error, from 0 to 180 degrees, for each label that has a heading."""
    labels = sorted({label for found, _ in images for label in found.heading_labels})
    if not labels:
        return {}
    ranking = rank_detections(images, num_classes)
    hit = ranking.hits(iou_thr)[0]
    found, truth = (concatenate_images(parts)[0][:, 4] for parts in zip(*images, strict=True))
    errors = {}
    # A head may have spare classes.
    for label in filter(lambda label: label < num_classes, labels):
        rows = np.arange(len(hit))[ranking.classes[label]]
        rows = rows[hit[rows]]
        turn = np.degrees(found[ranking.order[rows]] - truth[ranking.targets[rows]])
        errors[label] = np.abs((turn + 180) % 360 - 180)
    return errors


def heading_metrics(errors: np.ndarray, prefix: str = "") -> dict[str, float]:
    """Return the share of hits that point right and their mean error, or nothing without hits."""
    if not len(errors):
        return {}
    return {
        f"{prefix}heading_acc{TOLERANCE}": float((errors <= TOLERANCE).mean()),
        f"{prefix}heading_error": float(errors.mean()),
    }

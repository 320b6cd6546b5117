"""Rotated mAP and DOTA's submission files."""

# ruff: noqa: E402
from mmext.compat.mending import import_mmdet

import_mmdet()

from .average_precision import ClassScore, score_detections
from .dota_metric import DOTAMetric
from .instances import Detections, GroundTruth
from .patches import merge_patches
from .submission import write_submission

__all__ = [
    "ClassScore",
    "DOTAMetric",
    "Detections",
    "GroundTruth",
    "merge_patches",
    "score_detections",
    "write_submission",
]

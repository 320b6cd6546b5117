"""Rotated mAP, the analysis of errors, and DOTA's submission files."""

# ruff: noqa: E402
from mmext.compat.mending import import_mmdet

import_mmdet()

from .analysis import ErrorAnalysis, analyse_errors
from .average_precision import ClassScore, score_detections
from .dota_metric import DOTAMetric
from .instances import Detections, GroundTruth
from .submission import write_submission
from .tiles import merge_patches, merge_tiles

__all__ = [
    "ClassScore",
    "DOTAMetric",
    "Detections",
    "ErrorAnalysis",
    "GroundTruth",
    "analyse_errors",
    "merge_patches",
    "merge_tiles",
    "score_detections",
    "write_submission",
]

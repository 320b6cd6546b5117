"""Label readers, the DOTA data set, transforms for rotated boxes, and generated scenes."""

# ruff: noqa: E402
from mmext.compat.mending import import_mmdet

import_mmdet()

from .dota import DOTADataset
from .dota_labels import read_dota_labels
from .labels import Labels
from .scenes import SCENE_CLASSES, generate_scenes
from .transforms import (
    LoadImage,
    LoadRotatedAnnotations,
    RandomRotate,
    RandomRotatedCrop,
)

__all__ = [
    "SCENE_CLASSES",
    "DOTADataset",
    "Labels",
    "LoadImage",
    "LoadRotatedAnnotations",
    "RandomRotate",
    "RandomRotatedCrop",
    "generate_scenes",
    "read_dota_labels",
]

"""Label and image readers, data sets, transforms for rotated boxes, and generated scenes."""

# ruff: noqa: E402
from mmext.compat.mending import import_mmdet

import_mmdet()

from .discovery.layouts import find_splits
from .discovery.splits import Split
from .dota import DOTADataset
from .formats.base import BadObject
from .formats.dota import read_dota_labels
from .formats.label_format import LabelFormat
from .formats.registry import all_formats
from .io.folders import IMAGE_SUFFIXES
from .io.images import MAX_IMAGE_PIXELS, image_size, read_image
from .labels import Labels
from .oriented import OrientedDataset
from .problems import Problem
from .reading import LabelledImage, SplitLabels, read_split
from .scenes import SCENE_CLASSES, generate_scenes
from .transforms import (
    ConvertRotatedBoxType,
    LoadImage,
    LoadRotatedAnnotations,
    RandomRotate,
    RandomRotatedCrop,
)

FORMATS = tuple(one.name for one in all_formats())
"""The names of the label formats that come with mmext."""

__all__ = [
    "FORMATS",
    "IMAGE_SUFFIXES",
    "MAX_IMAGE_PIXELS",
    "SCENE_CLASSES",
    "BadObject",
    "ConvertRotatedBoxType",
    "DOTADataset",
    "LabelFormat",
    "LabelledImage",
    "Labels",
    "LoadImage",
    "LoadRotatedAnnotations",
    "OrientedDataset",
    "Problem",
    "RandomRotate",
    "RandomRotatedCrop",
    "Split",
    "SplitLabels",
    "find_splits",
    "generate_scenes",
    "image_size",
    "read_dota_labels",
    "read_image",
    "read_split",
]

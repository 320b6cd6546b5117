"""Layers, losses, task modules, backbones, heads and detectors. Importing them registers them."""

# ruff: noqa: E402
from typing import TYPE_CHECKING, Any

from mmext.compat.mending import import_mmdet
from mmext.utils.lazy import lazy_exports

# mmdet.models imports mmcv.ops, which needs the extension.
import_mmdet()

from .backbones import ResNet
from .dense_prediction import DensePrediction
from .detectors import OBBNet, OrientedRCNN, S2ANet
from .heads import (
    OBBHead,
    OrientedRPNHead,
    RotatedBBoxHead,
    S2AHead,
    S2ARefineHead,
    SSDHead,
    StandardRoIHead,
)
from .layers import (
    AlignConv,
    ORConv2d,
    PaddedConv1d,
    PaddedConv2d,
    PaddedConv3d,
    PaddedConvTranspose1d,
    PaddedConvTranspose2d,
    PaddedConvTranspose3d,
    RotationInvariantPooling,
)
from .losses import GDLoss, ProbIoULoss, RotatedIoULoss
from .multiband import MultibandDataPreprocessor
from .necks import TopDownNeck
from .pretrained import Pretrained
from .roi_extractors import ORRoIExtractor, RoIExtractor
from .task_modules import (
    DeltaXYWHTRBBoxCoder,
    MaxIoUAssigner,
    MidpointOffsetCoder,
    PriorBoxGenerator,
    RBbox2HBboxOverlaps2D,
    RBboxOverlaps2D,
    RotatedAnchorGenerator,
    TaskAlignedRotatedAssigner,
)

if TYPE_CHECKING:
    from mmext.export.network import ExportableDetector

    ExportableS2ANet = ExportableDetector

__all__ = [
    "AlignConv",
    "DeltaXYWHTRBBoxCoder",
    "DensePrediction",
    "ExportableDetector",
    "ExportableS2ANet",
    "GDLoss",
    "MaxIoUAssigner",
    "MidpointOffsetCoder",
    "MultibandDataPreprocessor",
    "OBBHead",
    "OBBNet",
    "ORConv2d",
    "ORRoIExtractor",
    "OrientedRCNN",
    "OrientedRPNHead",
    "PaddedConv1d",
    "PaddedConv2d",
    "PaddedConv3d",
    "PaddedConvTranspose1d",
    "PaddedConvTranspose2d",
    "PaddedConvTranspose3d",
    "Pretrained",
    "PriorBoxGenerator",
    "ProbIoULoss",
    "RBbox2HBboxOverlaps2D",
    "RBboxOverlaps2D",
    "ResNet",
    "RoIExtractor",
    "RotatedAnchorGenerator",
    "RotatedBBoxHead",
    "RotatedIoULoss",
    "RotationInvariantPooling",
    "S2AHead",
    "S2ANet",
    "S2ARefineHead",
    "SSDHead",
    "StandardRoIHead",
    "TaskAlignedRotatedAssigner",
    "TopDownNeck",
]


_lazy = lazy_exports(__name__, {"mmext.export.network": ["ExportableDetector"]})


def __getattr__(name: str) -> Any:
    return _lazy("ExportableDetector" if name == "ExportableS2ANet" else name)  # Its first name.

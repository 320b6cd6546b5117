"""Which detectors can be exported."""

from typing import Any

from mmext.utils import UserError

from .network import ExportableDetector
from .obbnet import ExportableOBBNet
from .s2anet import ExportableS2ANet

_NETWORKS = (ExportableOBBNet, ExportableS2ANet)
ONLY = f"Only {' and '.join(f'mmext.{one.detector.__name__}' for one in _NETWORKS)} can be exported"


def exportable_class(detector: Any, name: str = "another") -> type[ExportableDetector]:
    """Give the class that exports a class of detectors, or raise :class:`UserError`."""
    for network in _NETWORKS:
        if isinstance(detector, type) and issubclass(detector, network.detector):
            return network
    raise UserError(f"{ONLY}, and the model is {name}. Train one, or run this one in torch.")

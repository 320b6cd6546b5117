"""Detection heads."""

from .obb_head import OBBHead
from .oriented_rpn_head import OrientedRPNHead
from .rotated_bbox_head import RotatedBBoxHead
from .s2a_head import S2AHead
from .s2a_refine_head import S2ARefineHead
from .ssd_head import SSDHead
from .standard_roi_head import StandardRoIHead

__all__ = [
    "OBBHead",
    "OrientedRPNHead",
    "RotatedBBoxHead",
    "S2AHead",
    "S2ARefineHead",
    "SSDHead",
    "StandardRoIHead",
]

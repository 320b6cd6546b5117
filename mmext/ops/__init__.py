"""Operators with ``mmcv.ops``' signatures. They need torch, and nothing from OpenMMLab.

Boxes are ``(cx, cy, w, h, angle)`` in pixels and radians, clockwise on screen (y points down).
"""

from .runtime import version_check  # noqa: F401 - It comes before all that an old torch fails in.

# isort: split
from . import kernels  # noqa: F401 - It defines torch.ops.mmext.
from .active_rotated_filter import active_rotated_filter, rotation_indices
from .box_iou_rotated import box_iou_rotated
from .chamfer_distance import chamfer_distance
from .deform_conv import deform_conv2d, modulated_deform_conv2d
from .deform_conv_modules import DeformConv2d, ModulatedDeformConv2d
from .diff_iou_rotated import diff_iou_rotated_2d
from .focal_loss import sigmoid_focal_loss, softmax_focal_loss
from .gaussian_box_loss import gaussian_box_loss
from .max_iou_assign import max_iou_assign
from .ms_deform_attn import ms_deform_attn
from .multilevel_roi import multilevel_roi_extract
from .nms import batched_nms, nms, nms_quadri, nms_rotated
from .polygons import box_iou_quadri, convex_giou, convex_iou, min_area_polygons, points_in_polygons
from .prior_box import prior_box
from .riroi_align_rotated import RiRoIAlignRotated, riroi_align_rotated
from .roi_align import RoIAlign, RoIAlignRotated, roi_align, roi_align_rotated
from .roi_pool import RoIPool, roi_pool, roi_pool_nhwc
from .rotated_feature_align import rotated_feature_align
from .runtime.library import instruction_set, instruction_sets, use_instruction_set
from .runtime.registry import register_op, registered_ops
from .soft_nms import soft_nms
from .spec import Cost, OpSpec
from .task_aligned_assign import task_aligned_assign

__all__ = [
    "Cost",
    "DeformConv2d",
    "ModulatedDeformConv2d",
    "OpSpec",
    "RiRoIAlignRotated",
    "RoIAlign",
    "RoIAlignRotated",
    "RoIPool",
    "active_rotated_filter",
    "batched_nms",
    "box_iou_quadri",
    "box_iou_rotated",
    "chamfer_distance",
    "convex_giou",
    "convex_iou",
    "deform_conv2d",
    "diff_iou_rotated_2d",
    "gaussian_box_loss",
    "instruction_set",
    "instruction_sets",
    "max_iou_assign",
    "min_area_polygons",
    "modulated_deform_conv2d",
    "ms_deform_attn",
    "multilevel_roi_extract",
    "nms",
    "nms_quadri",
    "nms_rotated",
    "points_in_polygons",
    "prior_box",
    "register_op",
    "registered_ops",
    "riroi_align_rotated",
    "roi_align",
    "roi_align_rotated",
    "roi_pool",
    "roi_pool_nhwc",
    "rotated_feature_align",
    "rotation_indices",
    "sigmoid_focal_loss",
    "soft_nms",
    "softmax_focal_loss",
    "task_aligned_assign",
    "use_instruction_set",
]

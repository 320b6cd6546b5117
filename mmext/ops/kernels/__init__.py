"""The kernels of ``torch.ops.mmext``: each checks its arguments, lays out its tensors, and calls
the entries in the ``csrc`` folder of its name."""

from . import (  # noqa: F401
    active_rotated_filter,
    assign,
    box_iou_rotated,
    chamfer_distance,
    deform_conv,
    feature_align,
    focal_loss,
    gaussian_box_loss,
    layers,
    ms_deform_attn,
    multilevel_roi,
    nms,
    polygons,
    prior_box,
    riroi_align,
    roi_align,
    roi_pool,
    soft_nms,
    task_aligned_assign,
)

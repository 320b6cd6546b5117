"""One stock config for each family of models, and the operators that its run must reach."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Family:
    """A config in ``package``'s own folder. A ``*`` after an operator asks for its backward too."""

    package: str
    config: str
    operators: str
    # The images' size over the config's own.
    scale: float
    batch_size: int = 2

    @property
    def name(self) -> str:
        return f"{self.package}/{Path(self.config).parent}"

    @property
    def path(self) -> Path:
        folder = Path(importlib.util.find_spec(self.package).origin).parent
        return folder / ".mim" / "configs" / self.config


def _det(config, operators, scale=0.2, **rest):
    return Family("mmdet", f"{config}.py", operators, scale, **rest)


def _rotate(config, operators, scale=0.125):
    return Family("mmrotate", f"{config}.py", operators, scale)


_RCNN = "roi_align* nms"
_ROTATED = "box_iou_rotated nms_rotated"
_POINTS = "deform_conv2d* convex_giou min_area_polygons nms_rotated"

FAMILIES = [
    _det("atss/atss_r50_fpn_1x_coco", "nms"),
    _det("cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco", _RCNN),
    _det("dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco", f"deform_conv2d* {_RCNN}"),
    _det("dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco", f"modulated_deform_conv2d* {_RCNN}"),
    _det("faster_rcnn/faster-rcnn_r50_fpn_1x_coco", _RCNN),
    _det("fcos/fcos_r50-caffe_fpn_gn-head_1x_coco", "nms"),
    _det("gfl/gfl_r50_fpn_1x_coco", "nms"),
    _det("mask_rcnn/mask-rcnn_r50_fpn_1x_coco", _RCNN),
    _det("reppoints/reppoints-moment_r50_fpn-gn_head-gn_1x_coco", "deform_conv2d* nms"),
    _det("retinanet/retinanet_r50_fpn_1x_coco", "nms"),
    _det("rtmdet/rtmdet_tiny_8xb32-300e_coco", "nms"),
    _det("sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco", "roi_align*"),
    # Its last layers have no padding, so the image cannot shrink.
    _det("ssd/ssd300_coco", "nms", scale=1, batch_size=1),
    _det("tood/tood_r50_fpn_1x_coco", "deform_conv2d* nms"),
    _det("vfnet/vfnet_r50_fpn_1x_coco", "deform_conv2d* nms"),
    _det("yolox/yolox_s_8xb8-300e_coco", "nms"),
    _rotate("cfa/cfa-qbox_r50_fpn_1x_dota", f"convex_iou {_POINTS}"),
    _rotate(
        "convnext/rotated-retinanet-rbox-le90_convnext-tiny_fpn_kld-stable_adamw-1x_dota", _ROTATED
    ),
    _rotate("csl/rotated-retinanet-rbox-le90_r50_fpn_csl-gaussian_amp-1x_dota", _ROTATED),
    _rotate("gliding_vertex/gliding-vertex-qbox_r50_fpn_1x_dota", f"{_RCNN} nms_quadri"),
    _rotate("gwd/rotated-retinanet-rbox-le90_r50_fpn_gwd_1x_dota", _ROTATED),
    _rotate("h2rbox/h2rbox-le90_r50_fpn_adamw-1x_dota", "nms_rotated"),
    _rotate("kfiou/rotated-retinanet-hbox-le90_r50_fpn_kfiou_1x_dota", "nms_rotated"),
    _rotate("kld/rotated-retinanet-rbox-le90_r50_fpn_kld_1x_dota", _ROTATED),
    _rotate(
        "oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota", f"roi_align_rotated* nms {_ROTATED}"
    ),
    _rotate(
        "oriented_reppoints/oriented-reppoints-qbox_r50_fpn_1x_dota",
        f"chamfer_distance convex_iou {_POINTS}",
    ),
    _rotate("psc/rotated-fcos-hbox-le90_r50_fpn_psc-dual_1x_dota", "nms_rotated"),
    _rotate("r3det/r3det-oc_r50_fpn_1x_dota", f"rotated_feature_align* {_ROTATED}"),
    _rotate("redet/redet-le90_re50_refpn_1x_dota", f"riroi_align_rotated* {_RCNN} {_ROTATED}"),
    _rotate("roi_trans/roi-trans-le90_r50_fpn_1x_dota", f"roi_align_rotated* {_RCNN} {_ROTATED}"),
    _rotate("rotated_atss/rotated-atss-le90_r50_fpn_1x_dota", f"diff_iou_rotated_2d* {_ROTATED}"),
    _rotate("rotated_faster_rcnn/rotated-faster-rcnn-le90_r50_fpn_1x_dota", f"{_RCNN} nms_rotated"),
    _rotate("rotated_fcos/rotated-fcos-le90_r50_fpn_1x_dota", "diff_iou_rotated_2d* nms_rotated"),
    _rotate("rotated_reppoints/rotated-reppoints-qbox_r50_fpn_1x_dota", f"convex_iou {_POINTS}"),
    _rotate("rotated_retinanet/rotated-retinanet-rbox-le90_r50_fpn_1x_dota", _ROTATED),
    _rotate("rotated_rtmdet/rotated_rtmdet_tiny-3x-dota", f"diff_iou_rotated_2d* {_ROTATED}"),
    _rotate(
        "s2anet/s2anet-le135_r50_fpn_1x_dota", f"active_rotated_filter* deform_conv2d* {_ROTATED}"
    ),
    # Its assigner takes nine cells from each level, the one of stride 128 too.
    _rotate(
        "sasm_reppoints/sasm-reppoints-qbox_r50_fpn_1x_dota",
        f"convex_iou points_in_polygons {_POINTS}",
        scale=288 / 1024,
    ),
]
BY_NAME = {family.name: family for family in FAMILIES}

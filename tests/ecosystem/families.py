"""One stock config for each family of models, and the operators that its run must reach.

A family is a folder of an installed package's configs. One that is not listed here is tried all the
same, by its config with the shortest name.
"""

import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path

PACKAGES = {"mmdet": "MMDetection", "mmrotate": "MMRotate", "mmyolo": "MMYOLO"}
# The images' size over the config's own, which for most is then 128 px.
_SCALES = {"mmdet": 0.16, "mmrotate": 0.125}
_PARTS = {"_base_", "common"}
_TRACKING = {
    *("bytetrack", "deepsort", "mask2former_vis", "masktrack_rcnn", "ocsort", "qdtrack", "reid"),
    *("sort", "strongsort"),
}


@dataclass(frozen=True)
class Family:
    """A config in ``package``'s own folder. A ``*`` after an operator asks for its backward too."""

    package: str
    config: str
    operators: str
    scale: float
    batch_size: int = 2
    # Further packages, without which the family is expected to fail with an error that names one.
    needs: str = ""

    @property
    def name(self) -> str:
        return f"{self.package}/{Path(self.config).parts[0]}"

    def halved(self) -> "Family":
        """With images of half the size, unless the family needs more than most do."""
        # On a map of one cell, torch would give mixed precision a wrong gradient.
        small = self.scale <= max(_SCALES.values()) and "_amp" not in self.config
        return replace(self, scale=self.scale / 2) if small else self

    @property
    def path(self) -> Path:
        return configs_of(self.package) / self.config


def configs_of(package):
    """The folder of a package's configs, in a wheel or beside a checkout, or None."""
    spec = importlib.util.find_spec(package)
    if spec is None:
        return None
    folder = Path(spec.origin).parent
    return next(filter(Path.is_dir, [folder / ".mim/configs", folder.parent / "configs"]), None)


def _det(config, operators="", scale=_SCALES["mmdet"], **rest):
    return Family("mmdet", f"{config}.py", operators, scale, **rest)


def _rotate(config, operators, scale=_SCALES["mmrotate"], **rest):
    return Family("mmrotate", f"{config}.py", operators, scale, **rest)


_RCNN = "roi_align* nms"
_GROUNDING = "fairscale transformers"
_ROTATED = "box_iou_rotated nms_rotated"
_POINTS = "deform_conv2d* convex_giou min_area_polygons nms_rotated"

_CHOSEN = [
    _det("albu_example/mask-rcnn_r50_fpn_albu-1x_coco", _RCNN, needs="albumentations"),
    _det("atss/atss_r50_fpn_1x_coco", "nms"),
    _det("boxinst/boxinst_r50_fpn_ms-90k_coco", "nms", needs="skimage"),
    _det("cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco", _RCNN),
    _det("cascade_rpn/cascade-rpn_faster-rcnn_r50-caffe_fpn_1x_coco", f"deform_conv2d* {_RCNN}"),
    _det("centernet/centernet_r18-dcnv2_8xb16-crop512-140e_coco", "modulated_deform_conv2d*", 0.25),
    _det(
        "centripetalnet/centripetalnet_hourglass104_16xb6-crop511-210e-mstest_coco",
        "deform_conv2d*",
        127 / 511,
    ),
    _det("cityscapes/faster-rcnn_r50_fpn_1x_cityscapes", _RCNN, 0.125),
    _det("convnext/mask-rcnn_convnext-t-p4-w7_fpn_amp-ms-crop-3x_coco", _RCNN, needs="mmpretrain"),
    _det("cornernet/cornernet_hourglass104_8xb6-210e-mstest_coco", "soft_nms", 127 / 511),
    _det("crowddet/crowddet-rcnn_r50_fpn_8xb2-30e_crowdhuman", needs="torchvision"),
    _det("dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco", f"deform_conv2d* {_RCNN}"),
    _det("dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco", f"modulated_deform_conv2d* {_RCNN}"),
    _det("ddq/ddq-detr-4scale_r50_8xb2-12e_coco", "ms_deform_attn* nms"),
    _det("deformable_detr/deformable-detr_r50_16xb2-50e_coco", "ms_deform_attn*"),
    _det("detectors/detectors_cascade-rcnn_r50_1x_coco", f"deform_conv2d* {_RCNN}"),
    _det("dino/dino-4scale_r50_8xb2-12e_coco", "ms_deform_attn*"),
    _det("dsdl/coco", _RCNN),
    _det("dyhead/atss_r50_fpn_dyhead_1x_coco", "modulated_deform_conv2d* nms"),
    _det("efficientnet/retinanet_effb3_fpn_8xb4-crop896-1x_coco", "nms", 1 / 7),
    _det("empirical_attention/faster-rcnn_r50-attn1111_fpn_1x_coco", _RCNN),
    _det("faster_rcnn/faster-rcnn_r50_fpn_1x_coco", _RCNN),
    _det("fcos/fcos_r50-caffe_fpn_gn-head_1x_coco", "nms"),
    _det("fpg/retinanet_r50_fpg-chn128_crop640_50e_coco", "nms", 0.2),
    _det("gcnet/mask-rcnn_r50-gcb-r16-c3-c5_fpn_1x_coco", _RCNN),
    _det("gfl/gfl_r50_fpn_1x_coco", "nms"),
    _det(
        "glip/glip_atss_swin-t_a_fpn_dyhead_16xb2_ms-2x_funtune_coco",
        "modulated_deform_conv2d*",
        needs="transformers",
    ),
    _det("gn+ws/faster-rcnn_r50_fpn_gn-ws-all_1x_coco", _RCNN),
    _det("grounding_dino/grounding_dino_r50_scratch_8xb2_1x_coco", needs=_GROUNDING),
    _det("guided_anchoring/ga-retinanet_r50_fpn_1x_coco", "deform_conv2d* nms"),
    _det("hrnet/faster-rcnn_hrnetv2p-w18-1x_coco", _RCNN),
    _det("instaboost/mask-rcnn_r50_fpn_instaboost-4x_coco", _RCNN, needs="instaboostfast"),
    _det("lad/lad_r50-paa-r101_fpn_2xb8_coco_1x", "nms", needs="sklearn"),
    _det("legacy_1.x/faster-rcnn_r50_fpn_1x_coco_v1", _RCNN),
    _det("libra_rcnn/libra-faster-rcnn_r50_fpn_1x_coco", _RCNN),
    _det("mask2former/mask2former_r50_8xb2-lsj-50e_coco", "ms_deform_attn*", 0.125),
    _det("mask_rcnn/mask-rcnn_r50_fpn_1x_coco", _RCNN),
    _det("maskformer/maskformer_r50_ms-16xb1-75e_coco", needs="panopticapi"),
    _det("misc/d2_faster-rcnn_r50-caffe_fpn_ms-90k_coco", needs="detectron2"),
    _det("mm_grounding_dino/coco/grounding_dino_swin-t_finetune_16xb4_1x_coco", needs=_GROUNDING),
    _det("nas_fpn/retinanet_r50_nasfpn_crop640-50e_coco", "nms", 0.2),
    _det("openimages/retinanet_r50_fpn_32xb2-1x_openimages", "nms"),
    _det("paa/paa_r50_fpn_1x_coco", "nms", needs="sklearn"),
    _det("panoptic_fpn/panoptic-fpn_r50_fpn_1x_coco", _RCNN, needs="panopticapi"),
    _det("pascal_voc/retinanet_r50_fpn_1x_voc0712", "nms", 128 / 600),
    _det("pisa/faster-rcnn_r50_fpn_pisa_1x_coco", _RCNN),
    _det("pvt/retinanet_pvt-t_fpn_1x_coco", "nms"),
    _det("regnet/retinanet_regnetx-800MF_fpn_1x_coco", "nms"),
    _det("reppoints/reppoints-moment_r50_fpn-gn_head-gn_1x_coco", "deform_conv2d* nms"),
    _det("res2net/faster-rcnn_res2net-101_fpn_2x_coco", _RCNN),
    _det("resnest/faster-rcnn_s50_fpn_syncbn-backbone+head_ms-range-1x_coco", _RCNN),
    _det("resnet_strikes_back/retinanet_r50-rsb-pre_fpn_1x_coco", "nms"),
    _det("retinanet/retinanet_r50_fpn_1x_coco", "nms"),
    _det("rtmdet/rtmdet_tiny_8xb32-300e_coco", "nms", 0.2),
    _det("scratch/faster-rcnn_r50-scratch_fpn_gn-all_6x_coco", _RCNN),
    _det(
        "simple_copy_paste/mask-rcnn_r50_fpn_rpn-2conv_4conv1fc_syncbn-all_32xb2-ssj-scp-90k_coco",
        _RCNN,
        0.125,
    ),
    _det("sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco", "roi_align*"),
    # SSD's last layers have no padding, so the image cannot shrink.
    _det("ssd/ssd300_coco", "nms", scale=1, batch_size=1),
    _det(
        "strong_baselines/mask-rcnn_r50_fpn_rpn-2conv_4conv1fc_syncbn-all_lsj-50e_coco",
        _RCNN,
        0.125,
    ),
    _det("timm_example/retinanet_timm-tv-resnet50_fpn_1x_coco", "nms", needs="mmpretrain"),
    _det("tood/tood_r50_fpn_1x_coco", "deform_conv2d* nms"),
    _det("v3det/fcos_r50_fpn_8x4_sample1e-3_mstrain_v3det_2x", "nms"),
    _det("vfnet/vfnet_r50_fpn_1x_coco", "deform_conv2d* nms"),
    _det("wider_face/retinanet_r50_fpn_1x_widerface", "nms"),
    _det("yolo/yolov3_mobilenetv2_8xb24-320-300e_coco", "nms", 0.4),
    _det("yolox/yolox_s_8xb8-300e_coco", "nms", 0.2),
    _rotate("cfa/cfa-qbox_r50_fpn_1x_dota", f"convex_iou {_POINTS}"),
    _rotate(
        "convnext/rotated-retinanet-rbox-le90_convnext-tiny_fpn_kld-stable_adamw-1x_dota",
        _ROTATED,
        needs="mmcls",
    ),
    _rotate("csl/rotated-retinanet-rbox-le90_r50_fpn_csl-gaussian_amp-1x_dota", _ROTATED),
    _rotate("gliding_vertex/gliding-vertex-qbox_r50_fpn_1x_dota", f"{_RCNN} nms_quadri"),
    _rotate("gwd/rotated-retinanet-rbox-le90_r50_fpn_gwd_1x_dota", _ROTATED),
    _rotate("h2rbox/h2rbox-le90_r50_fpn_adamw-1x_dota", "nms_rotated"),
    _rotate("h2rbox_v2/h2rbox_v2-le90_r50_fpn-1x_dota", "nms_rotated"),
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
    Family("mmyolo", "yolov6/yolov6_n_syncbn_fast_8xb32-400e_coco.py", "nms", 0.2),
]


def _installed():
    """Each family of MMDetection and MMRotate, and MMYOLO's one."""
    chosen = {family.name: family for family in _CHOSEN}
    for package, scale in _SCALES.items():
        root = configs_of(package)
        folders = (
            {path.relative_to(root).parts[0] for path in root.glob("*/**/*.py")} if root else ()
        )
        for folder in sorted(set(folders) - _PARTS - _TRACKING):
            names = (path.relative_to(root).as_posix() for path in (root / folder).rglob("*.py"))
            shortest = min(names, key=lambda name: (name.endswith("_tta.py"), len(name), name))
            yield chosen.get(f"{package}/{folder}", Family(package, shortest, "", scale))
    yield from (one for one in _CHOSEN if one.package not in _SCALES and configs_of(one.package))


BY_NAME = {family.name: family for family in _installed()}

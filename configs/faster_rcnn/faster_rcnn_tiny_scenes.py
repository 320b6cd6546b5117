# A tiny Faster R-CNN on roi_pool, from scratch, on generated scenes.

_base_ = [
    "../_base_/models/faster_rcnn_r50_fpn.py",
    "../_base_/datasets/scenes_horizontal.py",
    "../_base_/short_run.py",
]

_strides = [8, 16]
model = dict(
    backbone=dict(
        depth=18,
        base_channels=16,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(1, 2),
        frozen_stages=-1,
        norm_eval=False,
        init_cfg=None,
    ),
    neck=dict(
        in_channels=[32, 64],
        out_channels=32,
        num_outs=len(_strides),
        norm_cfg=dict(type="GN", num_groups=4),
    ),
    rpn_head=dict(
        in_channels=32, feat_channels=32, anchor_generator=dict(scales=[3], strides=_strides)
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(
            roi_layer=dict(output_size=5),
            out_channels=32,
            featmap_strides=_strides,
            finest_scale=28,
        ),
        bbox_head=dict(num_classes=3, in_channels=32, roi_feat_size=5, fc_out_channels=128),
    ),
    train_cfg=dict(
        rpn=dict(assigner=dict(pos_iou_thr=0.5), sampler=dict(num=128)),
        rpn_proposal=dict(nms_pre=200, max_per_img=128),
        rcnn=dict(sampler=dict(num=48, pos_fraction=0.5)),
    ),
    test_cfg=dict(rpn=dict(max_per_img=128)),
)
del _strides

visualizer = dict(type="DetLocalVisualizer")

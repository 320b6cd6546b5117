# A tiny Oriented R-CNN, from scratch, on generated scenes.

_base_ = [
    "../_base_/models/oriented_rcnn_small_fpn.py",
    "../_base_/datasets/scenes.py",
    "../_base_/short_run.py",
]

model = dict(
    backbone=dict(base_channels=16, frozen_stages=-1, init_cfg=None),
    neck=dict(in_channels=[32, 64], out_channels=32, norm_cfg=dict(num_groups=4)),
    rpn_head=dict(in_channels=32, feat_channels=32),
    roi_head=dict(
        bbox_roi_extractor=dict(in_channels=32, out_channels=16, finest_scale=16),
        bbox_head=dict(num_classes=3, in_channels=16, fc_out_channels=128),
    ),
    train_cfg=dict(rcnn=dict(sampler=dict(num=48))),
    test_cfg=dict(rpn=dict(max_per_img=128), rcnn=dict(nms=dict(iou_threshold=0.1))),
)

# An Oriented R-CNN that a CPU can train in minutes: ResNet-18, 64 channels and a light RoI head.

_base_ = ["oriented_rcnn_r50_fpn.py"]

_strides = [8, 16]

model = dict(
    # Small objects do not need the last stage, which has three quarters of the weights.
    backbone=dict(
        depth=18,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(1, 2),
        norm_eval=False,
        init_cfg=dict(checkpoint="hf://timm/resnet18.a1_in1k"),
    ),
    # A normalised neck bears the high learning rate of a short schedule.
    neck=dict(
        in_channels=[128, 256],
        out_channels=64,
        num_outs=len(_strides),
        norm_cfg=dict(type="GN", num_groups=8),
    ),
    rpn_head=dict(
        in_channels=64,
        feat_channels=64,
        anchor_generator=dict(scales=[3], strides=_strides),
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(
            roi_layer=dict(output_size=5),
            in_channels=64,
            out_channels=32,
            rotations=4,
            featmap_strides=_strides,
            finest_scale=32,
        ),
        bbox_head=dict(in_channels=32, roi_feat_size=5, fc_out_channels=256),
    ),
    train_cfg=dict(
        # At an IoU of 0.7, most objects would have a single positive anchor.
        rpn=dict(
            assigner=dict(pos_iou_thr=0.5, min_pos_iou=0.1, ignore_iof_thr=0.4),
            sampler=dict(num=128),
            allowed_border=-1,
        ),
        rpn_proposal=dict(nms_pre=200, max_per_img=128),
        rcnn=dict(assigner=dict(ignore_iof_thr=0.4), sampler=dict(num=64, pos_fraction=0.5)),
    ),
    # The boxes of cars that are parked side by side overlap by more than the usual 0.1.
    test_cfg=dict(
        rpn=dict(nms_pre=1000, max_per_img=500),
        rcnn=dict(nms=dict(iou_threshold=0.2), max_per_img=300),
    ),
)

del _strides

# Oriented R-CNN with ResNet-50, for 15 classes in the le90 convention. The settings are the
# published ones, except that the RRoI layer takes the place of plain rotated RoIAlign.

_strides = [4, 8, 16, 32, 64]
_proposals = dict(
    nms_pre=2000, min_bbox_size=0, nms=dict(type="nms", iou_threshold=0.8), max_per_img=2000
)

model = dict(
    type="mmext.OrientedRCNN",
    data_preprocessor=dict(
        type="mmdet.DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=32,
    ),
    backbone=dict(
        type="mmdet.ResNet",
        depth=50,
        num_stages=4,
        out_indices=(0, 1, 2, 3),
        frozen_stages=1,
        zero_init_residual=False,
        norm_cfg=dict(type="BN", requires_grad=True),
        norm_eval=True,
        style="pytorch",
        init_cfg=dict(type="mmext.Pretrained", checkpoint="hf://timm/resnet50.tv_in1k"),
    ),
    neck=dict(
        type="mmdet.FPN",
        in_channels=[256, 512, 1024, 2048],
        out_channels=256,
        num_outs=len(_strides),
    ),
    rpn_head=dict(
        type="mmext.OrientedRPNHead",
        in_channels=256,
        feat_channels=256,
        anchor_generator=dict(
            type="mmdet.AnchorGenerator", scales=[8], ratios=[0.5, 1.0, 2.0], strides=_strides
        ),
        bbox_coder=dict(
            type="mmext.MidpointOffsetCoder",
            angle_version="le90",
            target_stds=(1.0, 1.0, 1.0, 1.0, 0.5, 0.5),
        ),
        loss_cls=dict(type="mmdet.CrossEntropyLoss", use_sigmoid=True, loss_weight=1.0),
        loss_bbox=dict(type="mmdet.SmoothL1Loss", beta=0.11, loss_weight=1.0),
    ),
    roi_head=dict(
        type="mmext.StandardRoIHead",
        bbox_roi_extractor=dict(
            type="mmext.ORRoIExtractor",
            roi_layer=dict(type="RoIAlignRotated", output_size=7, sampling_ratio=2),
            in_channels=256,
            out_channels=64,
            rotations=8,
            pool_orientations=True,
            featmap_strides=_strides[:4],
        ),
        bbox_head=dict(
            type="mmext.RotatedBBoxHead",
            num_classes=15,
            in_channels=64,
            roi_feat_size=7,
            fc_out_channels=1024,
            bbox_coder=dict(
                type="mmext.DeltaXYWHTRBBoxCoder",
                angle_version="le90",
                edge_swap=True,
                proj_xy=True,
                target_stds=(0.1, 0.1, 0.2, 0.2, 0.1),
            ),
            loss_cls=dict(type="mmdet.CrossEntropyLoss", loss_weight=1.0),
            loss_bbox=dict(type="mmdet.SmoothL1Loss", beta=1.0, loss_weight=1.0),
        ),
    ),
    train_cfg=dict(
        rpn=dict(
            assigner=dict(
                type="mmext.MaxIoUAssigner",
                pos_iou_thr=0.7,
                neg_iou_thr=0.3,
                min_pos_iou=0.3,
                ignore_iof_thr=-1,
                iou_calculator=dict(type="mmext.RBbox2HBboxOverlaps2D"),
            ),
            sampler=dict(
                type="mmdet.RandomSampler", num=256, pos_fraction=0.5, add_gt_as_proposals=False
            ),
            allowed_border=0,
            pos_weight=-1,
        ),
        rpn_proposal=_proposals,
        rcnn=dict(
            assigner=dict(
                type="mmext.MaxIoUAssigner",
                pos_iou_thr=0.5,
                neg_iou_thr=0.5,
                match_low_quality=False,
                ignore_iof_thr=-1,
                iou_calculator=dict(type="mmext.RBboxOverlaps2D"),
            ),
            sampler=dict(
                type="mmdet.RandomSampler", num=512, pos_fraction=0.25, add_gt_as_proposals=True
            ),
            pos_weight=-1,
        ),
    ),
    test_cfg=dict(
        rpn=_proposals,
        rcnn=dict(
            score_thr=0.05,
            nms_pre=-1,
            min_bbox_size=0,
            nms=dict(type="nms_rotated", iou_threshold=0.1),
            max_per_img=2000,
        ),
    ),
)

# Left in place, these would show in the config as settings that change nothing.
del _strides, _proposals

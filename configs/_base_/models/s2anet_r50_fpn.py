# S2ANet with ResNet-50, as published: 15 classes and the le135 convention.
# docs/how_to/configs.md shows how to change the classes, the size and the convention.

_strides = [8, 16, 32, 64, 128]
_head = dict(
    num_classes=15,
    in_channels=256,
    feat_channels=256,
    stacked_convs=2,
    bbox_coder=dict(
        type="mmext.DeltaXYWHTRBBoxCoder",
        angle_version="le135",
        norm_factor=1,
        edge_swap=False,
        proj_xy=True,
    ),
    loss_cls=dict(type="mmdet.FocalLoss", use_sigmoid=True, gamma=2.0, alpha=0.25, loss_weight=1.0),
    loss_bbox=dict(type="mmdet.SmoothL1Loss", beta=0.11, loss_weight=1.0),
)
_head_training = dict(
    assigner=dict(
        type="mmext.MaxIoUAssigner",
        pos_iou_thr=0.5,
        neg_iou_thr=0.4,
        min_pos_iou=0,
        ignore_iof_thr=-1,
        iou_calculator=dict(type="mmext.RBboxOverlaps2D"),
    ),
    allowed_border=-1,
    pos_weight=-1,
)

model = dict(
    type="mmext.S2ANet",
    data_preprocessor=dict(
        type="mmdet.DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=32,
    ),
    backbone=dict(
        type="mmext.ResNet",
        depth=50,
        num_stages=4,
        out_indices=(0, 1, 2, 3),
        frozen_stages=1,
        zero_init_residual=False,
        norm_cfg=dict(type="BN", requires_grad=True),
        norm_eval=True,
        style="pytorch",
        # timm's copy of the torchvision weights that the published model started from.
        init_cfg=dict(type="mmext.Pretrained", checkpoint="hf://timm/resnet50.tv_in1k"),
    ),
    neck=dict(
        type="mmdet.FPN",
        in_channels=[256, 512, 1024, 2048],
        out_channels=256,
        start_level=1,
        add_extra_convs="on_input",
        num_outs=len(_strides),
    ),
    bbox_head_init=dict(
        type="mmext.S2AHead",
        anchor_generator=dict(
            type="mmext.RotatedAnchorGenerator",
            angle_version="le135",
            scales=[4],
            ratios=[1.0],
            strides=_strides,
        ),
        **_head,
    ),
    bbox_head_refine=dict(
        type="mmext.S2ARefineHead",
        frm_cfg=dict(type="mmext.AlignConv", kernel_size=3, strides=_strides),
        **_head,
    ),
    train_cfg=dict(init=_head_training, refine=_head_training, stage_loss_weights=[1.0]),
    test_cfg=dict(
        score_thr=0.05,
        nms_pre=2000,
        min_bbox_size=0,
        nms=dict(type="nms_rotated", iou_threshold=0.1),
        max_per_img=2000,
    ),
)

# Left in place, these would show in the config as settings that change nothing.
del _strides, _head, _head_training

# OBBNet on the first three stages of ResNet-18, with a finest level of stride 4 for small objects.

model = dict(
    type="mmext.OBBNet",
    data_preprocessor=dict(
        type="mmdet.DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=32,
    ),
    backbone=dict(
        type="mmext.ResNet",
        depth=18,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(0, 1, 2),
        frozen_stages=0,
        zero_init_residual=False,
        norm_eval=False,
        init_cfg=dict(type="mmext.Pretrained", checkpoint="hf://timm/resnet18.a1_in1k"),
    ),
    neck=dict(type="mmext.TopDownNeck", in_channels=[64, 128, 256], out_channels=64),
    bbox_head=dict(type="mmext.OBBHead", num_classes=15, in_channels=64, strides=[4, 8, 16]),
    train_cfg=dict(
        assigner=dict(
            type="mmext.TaskAlignedRotatedAssigner", topk=9, alpha=0.5, beta=4.0, min_size=10
        )
    ),
    test_cfg=dict(
        score_thr=0.05,
        nms_pre=1000,
        nms=dict(type="nms_rotated", iou_threshold=0.4),
        max_per_img=300,
    ),
)

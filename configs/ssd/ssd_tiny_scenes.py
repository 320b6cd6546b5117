# A tiny SSD on prior_box, from scratch, on generated scenes.

_base_ = [
    "mmdet::_base_/models/ssd300.py",
    "../_base_/datasets/scenes_horizontal.py",
    "../_base_/short_run.py",
]

model = dict(
    data_preprocessor=dict(std=[58.395, 57.12, 57.375], pad_size_divisor=32),
    backbone=dict(
        _delete_=True,
        type="ResNet",
        depth=18,
        base_channels=16,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(1, 2),
        norm_eval=False,
    ),
    neck=dict(
        in_channels=(32, 64),
        out_channels=(32, 64, 64),
        level_strides=(2,),
        level_paddings=(1,),
        l2_norm_scale=None,
    ),
    bbox_head=dict(
        type="mmext.SSDHead",
        num_classes=3,
        in_channels=(32, 64, 64),
        anchor_generator=dict(
            _delete_=True,
            type="mmext.PriorBoxGenerator",
            strides=[8, 16, 32],
            ratios=[2, 3],
            min_sizes=[20, 36, 56],
            max_sizes=[36, 56, 80],
        ),
    ),
    train_cfg=dict(assigner=dict(type="mmext.MaxIoUAssigner")),
)

visualizer = dict(type="DetLocalVisualizer")

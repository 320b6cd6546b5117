# A tiny OBBNet, from scratch, on generated scenes.

_base_ = [
    "../_base_/models/obbnet_r18.py",
    "../_base_/datasets/scenes.py",
    "../_base_/short_run.py",
]

model = dict(
    backbone=dict(base_channels=16, out_indices=(1, 2), frozen_stages=-1, init_cfg=None),
    neck=dict(in_channels=[32, 64], out_channels=32),
    bbox_head=dict(num_classes=3, in_channels=32, strides=[8, 16]),
    train_cfg=dict(assigner=dict(min_size=16)),
)
optim_wrapper = dict(optimizer=dict(lr=4e-3))

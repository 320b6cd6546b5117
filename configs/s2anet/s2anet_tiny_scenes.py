# What `mmext demo` trains: a tiny S2ANet, from scratch, on generated scenes.

_base_ = [
    "../_base_/models/s2anet_small_fpn.py",
    "../_base_/datasets/scenes.py",
    "../_base_/default_runtime.py",
]

_head = dict(
    num_classes=3,
    in_channels=32,
    feat_channels=32,
    norm_cfg=dict(num_groups=4),
    loss_cls=dict(loss_weight=4.0),
)
model = dict(
    backbone=dict(base_channels=16, frozen_stages=-1, init_cfg=None),
    neck=dict(in_channels=[16, 32, 64, 128], out_channels=32),
    bbox_head_init=dict(anchor_generator=dict(scales=[3]), **_head),
    bbox_head_refine=_head,
    test_cfg=dict(nms=dict(iou_threshold=0.1)),
)
del _head

train_cfg = dict(type="IterBasedTrainLoop", max_iters=1100, val_interval=1100)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")

optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=3e-3, weight_decay=0.05, fused=True),
    clip_grad=dict(max_norm=10),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=50),
    dict(type="CosineAnnealingLR", by_epoch=False),
]

default_hooks = dict(checkpoint=dict(by_epoch=False, interval=400))
log_processor = dict(by_epoch=False)
custom_hooks = [
    dict(type="mmext.OpProfilerHook"),
    dict(type="mmext.OpAccuracyHook"),
    dict(type="mmext.ModelAccuracyHook"),
]
randomness = dict(seed=0)

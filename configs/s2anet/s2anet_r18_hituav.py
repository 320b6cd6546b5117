# Thermal drone images (HIT-UAV), on a CPU. docs/reference/data.md shows the folders.

_base_ = [
    "../_base_/models/s2anet_small_fpn.py",
    "../_base_/datasets/hituav.py",
    "../_base_/short_run.py",
]

model = dict(bbox_head_init=dict(num_classes=4), bbox_head_refine=dict(num_classes=4))
channels_last = True

train_cfg = dict(max_iters=1400, val_interval=1400)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=50),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
default_hooks = dict(checkpoint=dict(interval=350))

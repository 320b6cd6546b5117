# Thermal drone images (HIT-UAV), on a CPU. docs/reference/data.md shows the folders.

_base_ = [
    "../_base_/models/oriented_rcnn_small_fpn.py",
    "../_base_/datasets/hituav.py",
    "../_base_/short_run.py",
]

model = dict(roi_head=dict(bbox_head=dict(num_classes=4)))

train_cfg = dict(max_iters=900)
optim_wrapper = dict(optimizer=dict(lr=1e-3))

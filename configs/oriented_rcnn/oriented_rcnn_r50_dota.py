# Oriented R-CNN's recipe for DOTA 1.0, with the RRoI layer: ResNet-50, 1024 px tiles, 12 epochs.

_base_ = [
    "../_base_/models/oriented_rcnn_r50_fpn.py",
    "../_base_/datasets/dota.py",
    "../_base_/schedules/schedule_1x.py",
    "../_base_/default_runtime.py",
]

channels_last = True

optim_wrapper = dict(optimizer=dict(lr=0.005))

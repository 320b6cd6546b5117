# The published recipe for DOTA 1.0: ResNet-50, le135, 1024 px tiles, 12 epochs.

_base_ = [
    "../_base_/models/s2anet_r50_fpn.py",
    "../_base_/datasets/dota.py",
    "../_base_/schedules/schedule_1x.py",
    "../_base_/default_runtime.py",
]

channels_last = True

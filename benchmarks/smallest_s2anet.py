# The demo's S2ANet cut to one level, so that hook_cost.py can run 10,000 iterations in minutes.

_base_ = ["../configs/s2anet/s2anet_tiny_scenes.py"]

model = dict(
    backbone=dict(num_stages=1, strides=(2,), dilations=(1,), out_indices=(0,)),
    neck=dict(in_channels=[16], start_level=0, num_outs=1, add_extra_convs=False),
    bbox_head_init=dict(stacked_convs=1, anchor_generator=dict(strides=[8])),
    bbox_head_refine=dict(stacked_convs=1, frm_cfg=dict(strides=[8])),
)
train_dataloader = dict(batch_size=1)

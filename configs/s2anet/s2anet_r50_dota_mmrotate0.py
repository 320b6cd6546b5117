# The model that MMRotate 0.x trained for DOTA 1.0, to test or fine-tune its checkpoints.

_base_ = ["s2anet_r50_dota.py"]

model = dict(
    bbox_head_init=dict(anchor_generator=dict(angle_version=None)),
    bbox_head_refine=dict(frm_cfg=dict(share_weights=False)),
    test_cfg=dict(nms_pre_by_anchor=True),
)

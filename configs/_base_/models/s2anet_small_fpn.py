# An S2ANet that a CPU can train in minutes: ResNet-18, three levels and 64 channels.

_base_ = ["s2anet_r50_fpn.py"]

_strides = [8, 16, 32]
_head = dict(
    in_channels=64,
    feat_channels=64,
    # Normalised heads bear the high learning rate of a short schedule.
    norm_cfg=dict(type="GN", num_groups=8),
    # At equal weights the boxes' gradient drowns the classes', which a short run never makes up.
    loss_cls=dict(loss_weight=2.0),
)

model = dict(
    backbone=dict(
        depth=18,
        norm_eval=False,
        init_cfg=dict(checkpoint="hf://timm/resnet18.a1_in1k"),
    ),
    neck=dict(in_channels=[64, 128, 256, 512], out_channels=64, num_outs=len(_strides)),
    bbox_head_init=dict(anchor_generator=dict(strides=_strides), **_head),
    bbox_head_refine=dict(frm_cfg=dict(strides=_strides), **_head),
    train_cfg=dict(
        # A square anchor seldom reaches an IoU of 0.5 with a long object, which would leave most
        # objects with a single positive.
        init=dict(assigner=dict(pos_iou_thr=0.35, neg_iou_thr=0.3, ignore_iof_thr=0.4)),
        refine=dict(assigner=dict(ignore_iof_thr=0.4)),
    ),
    # The boxes of cars that are parked side by side overlap by more than the usual 0.1.
    test_cfg=dict(nms_pre=1000, nms=dict(iou_threshold=0.2), max_per_img=300),
)

del _strides, _head

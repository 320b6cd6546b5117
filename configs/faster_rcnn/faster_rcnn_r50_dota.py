# Faster R-CNN on roi_pool, for the upright boxes round the objects of DOTA 1.0.

_base_ = [
    "../_base_/models/faster_rcnn_r50_fpn.py",
    "../_base_/datasets/dota_horizontal.py",
    "../_base_/schedules/schedule_1x.py",
    "../_base_/default_runtime.py",
]

model = dict(
    roi_head=dict(bbox_head=dict(num_classes=15)),
    # A tile can hold many hundreds of objects.
    train_cfg=dict(rpn_proposal=dict(max_per_img=2000)),
    test_cfg=dict(rpn=dict(nms_pre=2000, max_per_img=2000), rcnn=dict(max_per_img=2000)),
)
visualizer = dict(type="DetLocalVisualizer")

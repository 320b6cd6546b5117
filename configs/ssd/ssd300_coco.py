# MMDetection's SSD300 recipe for COCO, with its 8,732 anchors from prior_box.

_base_ = ["mmdet::ssd/ssd300_coco.py"]

# MMDetection 3.3.0's own SSDHead fails at its first prediction, whatever the anchors.
model = dict(
    bbox_head=dict(type="mmext.SSDHead", anchor_generator=dict(type="mmext.PriorBoxGenerator")),
    train_cfg=dict(assigner=dict(type="mmext.MaxIoUAssigner")),
)

data_root = (__import__("os").environ.get("MMEXT_DATA") or "data") + "/coco/"
train_dataloader = dict(dataset=dict(dataset=dict(data_root=data_root)))
val_dataloader = dict(dataset=dict(data_root=data_root))
test_dataloader = val_dataloader
val_evaluator = dict(ann_file=data_root + "annotations/instances_val2017.json")
test_evaluator = val_evaluator

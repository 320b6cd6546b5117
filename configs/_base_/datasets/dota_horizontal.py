# DOTA 1.0 for horizontal detectors: each label is the upright box round its object.

_base_ = ["dota.py"]

train_pipeline = [
    dict(type="mmext.LoadImage"),
    dict(type="mmext.LoadRotatedAnnotations", box_type="hbox"),
    dict(type="Resize", scale=(1024, 1024), keep_ratio=True),
    dict(type="RandomFlip", prob=0.75, direction=["horizontal", "vertical", "diagonal"]),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="mmext.LoadImage"),
    dict(type="Resize", scale=(1024, 1024), keep_ratio=True),
    dict(type="mmext.LoadRotatedAnnotations", box_type="hbox"),
    dict(type="PackDetInputs"),
]

train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

# The scenes that mmext.datasets.generate_scenes writes. docs/reference/data.md has the call.

data_root = (__import__("os").environ.get("MMEXT_DATA") or "data") + "/scenes"
metainfo = dict(classes=("ship", "truck", "container"))

train_pipeline = [
    dict(type="mmext.LoadImage"),
    dict(type="mmext.LoadRotatedAnnotations"),
    dict(type="RandomFlip", prob=0.75, direction=["horizontal", "vertical", "diagonal"]),
    dict(type="mmext.RandomRotate", prob=0.5, angles=[90]),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="mmext.LoadImage"),
    dict(type="mmext.LoadRotatedAnnotations"),
    dict(type="PackDetInputs"),
]

train_dataloader = dict(
    batch_size=6,
    num_workers=0,
    sampler=dict(type="InfiniteSampler", shuffle=True),
    dataset=dict(
        type="mmext.DOTADataset",
        data_root=data_root,
        metainfo=metainfo,
        ann_file="train/labelTxt",
        data_prefix=dict(img_path="train/images"),
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=4,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="mmext.DOTADataset",
        data_root=data_root,
        metainfo=metainfo,
        ann_file="val/labelTxt",
        data_prefix=dict(img_path="val/images"),
        test_mode=True,
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="mmext.DOTAMetric")
test_evaluator = val_evaluator
